//! [`HostKernel`]: a kernel that runs on the host, whatever it was made from.
//!
//! A launch has a number of *items*. A *share* is a range of those items that one call of the
//! kernel handles, on one thread. The `parallel` module decides how a launch is cut into shares.

use std::ffi::c_void;
use std::fmt;
use std::ops::Range;

use ebbtide_runtime_core::contract::by_value::{self, JoinedArgs};
use ebbtide_runtime_core::driver::Arg;
use ebbtide_runtime_core::kernel::{Around, Code, Param, Signature};
use ebbtide_runtime_core::{HostSlab, Result, catch_panic, error, scope};
use smallvec::SmallVec;

use crate::speed::SpeedEstimate;

/// A kernel in C's calling convention. It handles the items from `begin` up to `end`, and may be
/// called on several threads at once with disjoint ranges. `args[i]` is the address of argument
/// `i`: of an array's first element, or of a scalar's or a struct's value. A struct is aligned to
/// 16 bytes.
pub type CFunction = unsafe extern "C" fn(begin: usize, end: usize, args: *const *mut c_void);

/// One call's part of a launch. Only [`HostKernel::run`] makes one, so code that is given a share
/// may rely on that function's safety contract.
pub struct Share<'a> {
    /// The items that this call handles.
    pub(crate) items: Range<usize>,
    /// The number of items in the whole launch.
    pub(crate) total: usize,
    pub(crate) args: &'a [Arg<HostSlab>],
}

/// What a C function finds at `args[i]` when an array is given for a [`Param::Opaque`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OpaqueArrays {
    /// It finds the array's first element, as for any other array.
    Elements,
    /// It finds the array's address. In C source the parameter is a struct, which is read whole.
    AddressByValue,
}

type Body = dyn Fn(Share<'_>) + Send + Sync;

/// A loaded CPU kernel.
pub struct HostKernel {
    pub(crate) signature: Signature,
    pub(crate) speed: SpeedEstimate,
    body: Box<Body>,
}

impl HostKernel {
    pub(crate) fn new(
        signature: Signature,
        body: impl Fn(Share<'_>) + Send + Sync + 'static,
    ) -> Self {
        Self { signature, speed: SpeedEstimate::default(), body: Box::new(body) }
    }

    /// Makes a kernel that calls `function`. Whoever launches the kernel has to vouch that the
    /// function is sound for that launch.
    pub fn c_function(name: &str, function: CFunction, params: Vec<Param>) -> Self {
        Self::c_function_in((), Signature::new(name, params), function, OpaqueArrays::Elements)
    }

    /// Like [`c_function`](Self::c_function), but the kernel also keeps alive the `library` that
    /// contains the function.
    pub(crate) fn c_function_in(
        library: impl Send + Sync + 'static,
        signature: Signature,
        function: CFunction,
        opaque_arrays: OpaqueArrays,
    ) -> Self {
        if signature.params.iter().any(|param| matches!(param, Param::Opaque(_))) {
            let params = signature.params.clone();
            return Self::new(signature, move |share| {
                let _keep = &library;
                // SAFETY: the caller of `run` vouches that the function is sound for this launch.
                unsafe { call_with_structs(function, &params, opaque_arrays, &share) }
            });
        }
        Self::new(signature, move |share| {
            // Mentioning the library makes the closure own it.
            let _keep = &library;
            let addresses: SmallVec<[*mut c_void; 16]> = (share.args.iter())
                .map(|arg| match arg {
                    Arg::Array(region, _) => region.start().cast(),
                    Arg::Scalar(value) => value.bytes().as_ptr().cast_mut().cast(),
                })
                .collect();
            // SAFETY: the caller of `run` vouches that the function is sound for these arguments.
            unsafe { function(share.items.start, share.items.end, addresses.as_ptr()) }
        })
    }

    /// Returns a kernel that calls `around` for each share, and gives it the original body to call.
    /// However often `around` calls that, the body runs at most once for the share.
    pub(crate) fn wrapped(self, Around(around): Around) -> Self {
        let Self { signature, body, .. } = self;
        Self::new(signature, move |share| {
            let mut share = Some(share);
            around(&mut || share.take().map_or((), &body));
        })
    }

    /// Runs the range `items`, of a launch that has `total` items, on this thread. A panic in the
    /// kernel is returned as an error.
    ///
    /// # Safety
    /// - The arguments must match the signature, and be valid and aligned.
    /// - A written array may overlap no other argument, and one that is split among the shares must
    ///   have a multiple of `total` elements.
    /// - Nothing else may make a conflicting access, except calls for other items of this launch.
    /// - If the kernel is native code, that code must be sound for these arguments.
    #[inline]
    #[doc(hidden)]
    pub unsafe fn run(
        &self,
        items: Range<usize>,
        total: usize,
        args: &[Arg<HostSlab>],
    ) -> Result<()> {
        scope::as_device(|| catch_panic(|| (self.body)(Share { items, total, args }))).map_err(
            |panic| error!(KernelFailed, "the kernel `{}` panicked: {panic}", self.signature.name),
        )
    }
}

/// Calls a `function` whose `params` may include structs, which arrive in pieces.
///
/// # Safety
/// The share's arguments must match `params`, and the function must be sound for them.
unsafe fn call_with_structs(
    function: CFunction,
    params: &[Param],
    opaque_arrays: OpaqueArrays,
    share: &Share<'_>,
) {
    let joined = JoinedArgs::new(params, share.args, |at| at.start().expose_provenance() as u64);
    let mut addresses = SmallVec::<[*mut c_void; 16]>::new();
    // This is the index of each parameter's first argument in turn.
    let mut position = 0;
    for (param, value) in params.iter().zip(joined.addresses()) {
        let is_struct = matches!(param, Param::Opaque(_));
        addresses.push(match &share.args[position] {
            Arg::Array(region, _) if !is_struct || opaque_arrays == OpaqueArrays::Elements => {
                region.start().cast()
            }
            _ => value,
        });
        position += by_value::piece_count(param.size());
    }
    // SAFETY: the caller vouches for the function, and `joined` outlives the call.
    unsafe { function(share.items.start, share.items.end, addresses.as_ptr()) }
}

impl From<HostKernel> for Code {
    fn from(kernel: HostKernel) -> Self {
        Self::Native("a Rust closure or C function", Box::new(kernel))
    }
}

impl fmt::Debug for HostKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostKernel").field(&self.signature).finish()
    }
}
