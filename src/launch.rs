//! Launches: their arguments, and the one place where those are checked.

use ebbtide_runtime_core::kernel::Signature;
use ebbtide_runtime_core::{Scalar, client, ensure, error};
use smallvec::SmallVec;

use crate::profile::span;
use crate::stream::overlap;
use crate::{
    Access, Array, DType, Element, Error, Future, Grid, Kernel, Param, Result, Stream, Value,
    ValueType,
};

/// One argument of a launch, made from a scalar or an `&Array`; in a graph, from a scalar or a
/// `&Value`.
#[derive(Debug)]
pub struct Arg<'a, V = Array>(pub(crate) Given<'a, V>);

#[derive(Debug)]
pub(crate) enum Given<'a, V> {
    Array(&'a V),
    Scalar(Scalar),
}

impl<V> Clone for Arg<'_, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Arg<'_, V> {}

impl<V> Clone for Given<'_, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Given<'_, V> {}

impl<V> Arg<'_, V> {
    /// A scalar of a dtype known only at run time.
    #[inline]
    pub fn scalar(value: Scalar) -> Self {
        Self(Given::Scalar(value))
    }
}

impl<T: Element, V> From<T> for Arg<'_, V> {
    #[inline]
    fn from(value: T) -> Self {
        Self::scalar(Scalar::new(value))
    }
}

/// The arguments of a launch: a tuple of up to 16 `&Array`s and scalars, one `&Array`, or a slice
/// of [`Arg`]s. A graph takes `&Value`s in place of arrays.
pub trait Args<'a, V: 'a = Array>: Sealed<'a, V> {}

impl<'a, V: 'a, A: Sealed<'a, V>> Args<'a, V> for A {}

mod private {
    pub trait Sealed<'a, V: 'a> {
        /// The arguments, in order.
        fn into_args(self) -> impl AsRef<[super::Arg<'a, V>]>;
    }
}
use private::Sealed;

impl<'a, V> Sealed<'a, V> for &[Arg<'a, V>] {
    #[inline]
    fn into_args(self) -> impl AsRef<[Arg<'a, V>]> {
        self
    }
}

macro_rules! arrays {
    ($($type:ty)*) => {$(
        impl<'a> From<&'a $type> for Arg<'a, $type> {
            #[inline]
            fn from(array: &'a $type) -> Self {
                Self(Given::Array(array))
            }
        }

        impl<'a> Sealed<'a, $type> for &'a $type {
            #[inline]
            fn into_args(self) -> impl AsRef<[Arg<'a, $type>]> {
                [Arg::from(self)]
            }
        }
    )*};
}

arrays!(Array Value);

macro_rules! tuples {
    ($($name:ident)*) => {
        impl<'a, V: 'a, $($name: Into<Arg<'a, V>>),*> Sealed<'a, V> for ($($name,)*) {
            #[inline]
            #[allow(non_snake_case)]
            fn into_args(self) -> impl AsRef<[Arg<'a, V>]> {
                let ($($name,)*) = self;
                [$($name.into()),*]
            }
        }
        tuples!(@shorter $($name)*);
    };
    (@shorter) => {};
    (@shorter $first:ident $($rest:ident)*) => { tuples!($($rest)*); };
}

tuples!(A B C D E F G H I J K L M N O P);

impl Stream {
    /// Runs `kernel` over `size` items, or another [`Grid`], in place on its arguments.
    ///
    /// The arrays are on this stream's device, and one that is written overlaps no other. The future
    /// fails if the kernel or the making of its inputs does, and so do the arrays that it writes.
    #[inline]
    pub fn launch<'a>(
        &self,
        kernel: &Kernel,
        size: impl Into<Grid>,
        args: impl Args<'a>,
    ) -> Result<Future> {
        self.launch_with(kernel, size.into(), args.into_args().as_ref())
    }

    fn launch_with(&self, kernel: &Kernel, grid: Grid, args: &[Arg<'_>]) -> Result<Future> {
        let (name, params, ours) = (kernel.name(), kernel.params(), self.client());
        ensure!(
            kernel.0.client == *ours,
            InvalidArgument,
            "`{name}` is a kernel of another client"
        );
        check_count(&kernel.0.signature, args.len())?;

        let mut checked = SmallVec::<[_; 16]>::new();
        for (index, (param, arg)) in params.iter().zip(args).enumerate() {
            let explain = |cause: Error| cause.within(format_args!("argument {index} of `{name}`"));
            let arg = self.check(param, arg, grid).map_err(explain)?;
            if !kernel.0.may_overlap {
                check_overlap(&arg, &checked).map_err(explain)?;
            }
            checked.push(arg);
        }
        if grid.is_empty() {
            // Nothing runs, but a deleted array is as much an error as in any other launch.
            let deleted = |arg: &Arg<'_>| matches!(arg.0, Given::Array(it) if it.is_deleted());
            return if args.iter().any(deleted) {
                Err(client::deleted())
            } else {
                Ok(Future::ready())
            };
        }
        let _span = span!("launch", kernel = name);
        let (stream, kernel) = (self.backend()?, &**kernel.0.backend.get()?);
        // SAFETY: the arguments match the signature, a view is aligned for its dtype, and the
        // kernel's source was safe code or has been vouched for.
        self.issue(name, None, || unsafe { stream.launch(kernel, grid, &checked) })
    }

    #[inline]
    fn check<'a>(&self, param: &Param, arg: &Arg<'a>, grid: Grid) -> Result<client::Arg<'a>> {
        match arg.0 {
            Given::Scalar(value) => check_argument(param, Given::Scalar(value), grid)
                .map(|_| client::Arg::Scalar(value)),
            Given::Array(array) => {
                let access = check_argument(param, Given::Array(&array.layout().value_type), grid)?;
                let span =
                    if access.writes() { self.destination(array) } else { self.local(array) };
                Ok(client::Arg::Array(span?, access))
            }
        }
    }
}

#[inline]
pub(crate) fn check_count(Signature { name, params, .. }: &Signature, given: usize) -> Result<()> {
    let wanted = params.len();
    ensure!(wanted == given, InvalidArgument, "`{name}` takes {wanted} arguments, not {given}");
    Ok(())
}

/// Holds an argument's type to its parameter, and returns what the kernel does with it.
#[inline]
pub(crate) fn check_argument(
    param: &Param,
    arg: Given<'_, ValueType>,
    grid: Grid,
) -> Result<Access> {
    match (*param, arg) {
        (Param::Scalar(dtype), Given::Scalar(value)) if dtype == value.dtype() => Ok(Access::Read),
        (Param::Array { dtype, access, split, .. }, Given::Array(array))
            if dtype.is_none_or(|dtype| accepts(dtype, array.dtype())) =>
        {
            if let (true, Grid::Items(items @ 1..)) = (split, grid) {
                let size = array.size() as u64;
                ensure!(
                    size == items || size.is_multiple_of(items),
                    InvalidArgument,
                    "{array} cannot be shared evenly among the launch's {items} items"
                );
            }
            Ok(access)
        }
        (Param::Opaque(size), Given::Scalar(value)) if size == value.dtype().size() => {
            Ok(Access::Read)
        }
        (Param::Opaque(Param::ADDRESS_SIZE), Given::Array(_)) => Ok(Access::ReadWrite),
        _ => Err(mismatch(param, arg)),
    }
}

#[inline]
fn accepts(wanted: DType, given: DType) -> bool {
    wanted == given || (wanted, given) == (DType::U8, DType::Bool)
}

#[cold]
fn mismatch(param: &Param, arg: Given<'_, ValueType>) -> Error {
    let wanted = match param {
        Param::Scalar(dtype) => format!("a scalar of {dtype}"),
        Param::Array { dtype: Some(dtype), .. } => format!("an array of {dtype}"),
        Param::Opaque(Param::ADDRESS_SIZE) => "an array, or a scalar of 8 bytes".to_owned(),
        Param::Opaque(size) => format!("a scalar of {size} bytes"),
        _ => "an array".to_owned(),
    };
    match arg {
        Given::Array(it) => error!(InvalidArgument, "expected {wanted}, got {it}"),
        Given::Scalar(it) => {
            error!(InvalidArgument, "expected {wanted}, got a {} scalar", it.dtype())
        }
    }
}

#[inline]
fn check_overlap(arg: &client::Arg<'_>, earlier: &[client::Arg<'_>]) -> Result<()> {
    let client::Arg::Array(span, access) = arg else { return Ok(()) };
    for (index, other) in earlier.iter().enumerate() {
        let conflicts = matches!(other, client::Arg::Array(theirs, their_access)
            if overlap(span, theirs) && (access.writes() || their_access.writes()));
        ensure!(!conflicts, InvalidArgument, "it overlaps argument {index}, and one is written");
    }
    Ok(())
}
