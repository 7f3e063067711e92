//! A kernel that runs on the host, whatever it was made from.

use std::ffi::c_void;
use std::fmt;
use std::ops::Range;

use ebbtide_runtime_core::driver::Arg;
use ebbtide_runtime_core::kernel::{Around, Code, Param, Signature};
use ebbtide_runtime_core::{Result, catch_panic, error, scope};
use smallvec::SmallVec;

use crate::HostSlab;
use crate::spread::Cost;

/// A kernel in C's calling convention. It handles the items from `begin` up to `end`, and may be
/// called on several threads at once with disjoint ranges. `args[i]` is the address of argument
/// `i`: of an array's first element, or of a scalar's value.
pub type CFunction = unsafe extern "C" fn(begin: usize, end: usize, args: *const *mut c_void);

/// A share of a launch. Only [`HostKernel::run`] makes one, so its holder may rely on that
/// function's contract.
pub struct Share<'a> {
    pub(crate) items: Range<usize>,
    pub(crate) total: usize,
    pub(crate) args: &'a [Arg<HostSlab>],
}

type Body = dyn Fn(Share<'_>) + Send + Sync;

/// A loaded CPU kernel.
pub struct HostKernel {
    pub(crate) signature: Signature,
    pub(crate) cost: Cost,
    body: Box<Body>,
}

impl HostKernel {
    pub(crate) fn new(
        signature: Signature,
        body: impl Fn(Share<'_>) + Send + Sync + 'static,
    ) -> Self {
        Self { signature, cost: Cost::default(), body: Box::new(body) }
    }

    /// A kernel that calls `function`. Whoever launches it answers for what that does.
    pub fn c_function(name: &str, function: CFunction, params: Vec<Param>) -> Self {
        Self::c_function_in((), Signature::new(name, params), function)
    }

    /// The same, keeping alive the `library` that the function lies in.
    pub(crate) fn c_function_in(
        library: impl Send + Sync + 'static,
        signature: Signature,
        function: CFunction,
    ) -> Self {
        Self::new(signature, move |share| {
            let _keep = &library;
            let addresses: SmallVec<[*mut c_void; 16]> = (share.args.iter())
                .map(|arg| match arg {
                    Arg::Array(region, _) => region.start().cast(),
                    Arg::Scalar(value) => value.bytes().as_ptr().cast_mut().cast(),
                })
                .collect();
            // SAFETY: the caller of `run` vouches for the function with these arguments.
            unsafe { function(share.items.start, share.items.end, addresses.as_ptr()) }
        })
    }

    /// Has `around` make each call of the body, which runs at most once however often it is asked to.
    pub(crate) fn wrapped(self, Around(around): Around) -> Self {
        let Self { signature, body, .. } = self;
        Self::new(signature, move |share| {
            let mut share = Some(share);
            around(&mut || share.take().map_or((), &body));
        })
    }

    /// Runs `items` out of `total` on this thread, and turns a panic into an error.
    ///
    /// # Safety
    /// The arguments match the signature, and are valid and aligned. Written ones overlap no other,
    /// and split ones have a multiple of `total` elements. Nothing else makes a conflicting access,
    /// except calls for other items of this launch. Native code is sound for all this.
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
