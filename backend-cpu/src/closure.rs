//! Makes kernels from typed Rust closures.
//!
//! The closure's parameter types give the kernel its signature. Every launch is checked against
//! that signature, which is what makes it sound to turn the arguments back into slices here.

use std::ops::Range;
use std::slice;

use ebbtide_runtime_core::driver::Arg;
use ebbtide_runtime_core::kernel::{Access, Param, Signature};
use ebbtide_runtime_core::{Element, Plain};

use self::private::{ClosureArg, Sealed};
use crate::kernel::{HostKernel, Share};

/// A closure that can be a kernel: `Fn(Range<usize>, ...)` with up to 12 more parameters.
///
/// A launch of `n` items calls the closure with ranges that are disjoint and together cover `0..n`.
/// The calls may run on several threads at once.
///
/// | Parameter | Gets |
/// |---|---|
/// | `&[T]` | the whole array |
/// | `&mut [T]` | the range's part of the array, whose whole length must be a multiple of `n` |
/// | `T` | a scalar |
///
/// An array of bools is passed as a slice of `u8`. `Params` is inferred from the types that the
/// closure's parameters are annotated with.
pub trait KernelFn<Params>: Sealed<Params> {}

impl<Params, F: Sealed<Params>> KernelFn<Params> for F {}

impl HostKernel {
    /// Makes a kernel that calls `closure`. No launch that matches its signature can be unsound.
    pub fn closure<Params, F: KernelFn<Params>>(name: &str, closure: F) -> Self {
        Self::new(Signature::new(name, F::params()), move |share| closure.call_with(&share))
    }
}

/// Traits that have to be `pub` to appear in the bounds of [`KernelFn`], but that other crates can
/// neither name nor implement.
mod private {
    use super::{Param, Share};

    pub trait Sealed<Params>: Send + Sync + 'static {
        /// The kernel's parameters: those of the closure, less its range.
        fn params() -> Vec<Param>;
        /// Calls the closure for one share of a launch.
        fn call_with(&self, share: &Share<'_>);
    }

    /// A type that a kernel's closure can take as a parameter.
    ///
    /// `Kind` has no meaning. It differs between the three implementations, which the compiler
    /// would otherwise refuse as overlapping.
    pub trait ClosureArg<Kind> {
        /// This type, with any reference in it lasting for `'a`.
        type Borrowed<'a>;
        fn param() -> Param;

        /// Gives the value of argument `index` for this share.
        ///
        /// # Safety
        /// The kernel's parameter `index` must be `Self::param()`, and each argument may be taken
        /// only once for a share.
        unsafe fn take<'a>(share: &Share<'a>, index: usize) -> Self::Borrowed<'a>;
    }
}

/// Returns the address of an array argument's first element, and its number of elements.
#[inline]
fn elements<T>(share: &Share<'_>, index: usize) -> (*mut T, usize) {
    let Arg::Array(region, _) = &share.args[index] else { unreachable!("checked at launch") };
    (region.start().cast(), region.len as usize / size_of::<T>())
}

impl<T: Plain> ClosureArg<[u8; 0]> for &[T] {
    type Borrowed<'a> = &'a [T];

    fn param() -> Param {
        Param::array(T::DTYPE, Access::Read)
    }

    #[inline]
    unsafe fn take<'a>(share: &Share<'a>, index: usize) -> &'a [T] {
        let (first, len) = elements::<T>(share, index);
        // SAFETY: by the contract of `HostKernel::run`, the array is valid and aligned, and nothing
        // writes it during the launch. Any bits are a valid `T`, since it is `Plain`.
        unsafe { slice::from_raw_parts(first, len) }
    }
}

impl<T: Plain> ClosureArg<[u8; 1]> for &mut [T] {
    type Borrowed<'a> = &'a mut [T];

    fn param() -> Param {
        Param::split(T::DTYPE)
    }

    #[inline]
    unsafe fn take<'a>(share: &Share<'a>, index: usize) -> &'a mut [T] {
        let (first, len) = elements::<T>(share, index);
        // This is the number of elements per item. The usual case avoids a division.
        let each = if len == share.total { 1 } else { len / share.total };
        let items = &share.items;
        // SAFETY: by the contract of `HostKernel::run`, the array is valid and overlaps no other
        // argument. Shares have disjoint items, all below `total`, so their slices are disjoint and
        // in bounds. Any bits are a valid `T`, since it is `Plain`.
        unsafe { slice::from_raw_parts_mut(first.add(items.start * each), items.len() * each) }
    }
}

impl<T: Element> ClosureArg<[u8; 2]> for T {
    type Borrowed<'a> = T;

    fn param() -> Param {
        Param::Scalar(T::DTYPE)
    }

    #[inline]
    unsafe fn take(share: &Share<'_>, index: usize) -> T {
        let Arg::Scalar(value) = &share.args[index] else { unreachable!("checked at launch") };
        // SAFETY: the argument matches `Self::param()`, so it has `T`'s dtype. A `Scalar` is
        // aligned for its dtype, and holds a bool only as 0 or 1.
        unsafe { value.bytes().as_ptr().cast::<T>().read() }
    }
}

/// Implements [`Sealed`] for closures with each number of parameters, from none to all those
/// listed. Each parameter is given as the name of its type, the name of its `Kind`, and its index.
macro_rules! closures {
    ([$($done:tt)*]) => {
        closures!(@one $($done)*);
    };
    ([$($done:tt)*] $next:tt $($rest:tt)*) => {
        closures!(@one $($done)*);
        closures!([$($done)* $next] $($rest)*);
    };
    (@one $(($arg:ident $kind:ident $index:literal))*) => {
        // The first bound on `F` lets the compiler infer the parameters' types. The second makes
        // the closure accept any lifetime, so it cannot keep a slice after the call.
        impl<F, $($arg: ClosureArg<$kind>, $kind),*> Sealed<($(($arg, $kind),)*)> for F
        where
            F: Fn(Range<usize>, $($arg),*) + Send + Sync + 'static,
            F: for<'a> Fn(Range<usize>, $($arg::Borrowed<'a>),*),
        {
            fn params() -> Vec<Param> {
                vec![$($arg::param()),*]
            }

            #[inline]
            fn call_with(&self, share: &Share<'_>) {
                // This picks the second of `F`'s two `Fn` bounds, since a plain call would be
                // ambiguous.
                fn pick<$($arg,)* F: Fn(Range<usize>, $($arg),*)>(closure: &F) -> &impl Fn(Range<usize>, $($arg),*) {
                    closure
                }
                let closure = pick::<$($arg::Borrowed<'_>,)* F>(self);
                // SAFETY: `params` made the kernel's signature from these same types, and each
                // index is taken once.
                closure(share.items.clone(), $(unsafe { $arg::take(share, $index) }),*)
            }
        }
    };
}

closures!([] (A0 K0 0) (A1 K1 1) (A2 K2 2) (A3 K3 3) (A4 K4 4) (A5 K5 5) (A6 K6 6) (A7 K7 7)
    (A8 K8 8) (A9 K9 9) (A10 K10 10) (A11 K11 11));
