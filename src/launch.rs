//! Launching a kernel on a stream, and the types that a launch's arguments are given as.
//!
//! Backends trust what they are given, so every argument is checked here first. The rules that need
//! only types are in [`ebbtide_program::launch`], and graphs use them too. This file adds the
//! checks that need real arrays: that each is on the stream's device, and can be written if it will
//! be.
//!
//! This is a hot path. A launch of up to 16 arguments allocates nothing here. A struct counts as
//! one argument for each of its [pieces](by_value).

use std::{mem, ptr, slice};

use ebbtide_program::launch::{
    check_array, check_count, check_overlap, check_scalar, check_struct,
};
use ebbtide_runtime_core::contract::by_value;
use ebbtide_runtime_core::{Scalar, client, ensure};
use smallvec::SmallVec;

use crate::profile::span;
use crate::stream::overlap;
use crate::{
    Array, DType, Element, Error, Future, Grid, Kernel, Param, Result, Stream, Symbol, Value,
};

/// One argument of a launch. It converts from a scalar, from an `&Array` for a launch on a stream,
/// and from a `&Value` or a `&Symbol` for a launch in a graph. [`from_struct`](Self::from_struct)
/// and [`from_bytes`](Self::from_bytes) make one that passes a struct by value.
#[derive(Debug)]
pub struct Arg<'a, V = Array>(pub(crate) ArgKind<'a, V>);

/// What an [`Arg`] holds. `V` is [`Array`] or [`Value`].
#[derive(Debug)]
pub(crate) enum ArgKind<'a, V> {
    Array(&'a V),
    Scalar(Scalar),
    Struct(&'a [u8]),
    /// Only an argument of a graph's launch can be this.
    Symbol(&'a Symbol),
}

// Deriving these would require `V: Copy`, though only a reference to a `V` is copied.
impl<V> Clone for Arg<'_, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Arg<'_, V> {}

impl<V> Clone for ArgKind<'_, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for ArgKind<'_, V> {}

/// A struct whose bytes can be given to a kernel, by [`Arg::from_struct`]. Declare it with
/// `#[repr(C)]`, so that its layout is the one that the kernel expects.
///
/// # Safety
/// Every byte of every value must be initialised. So the type may have no padding: where C would
/// put some, declare a field.
pub unsafe trait NoPadding: Copy {}

impl<'a, V> Arg<'a, V> {
    /// A struct that the kernel takes by value. The launch copies it, and checks only its size.
    #[inline]
    pub fn from_struct<T: NoPadding>(value: &'a T) -> Self {
        // SAFETY: the slice covers exactly `value`, for the same lifetime. `NoPadding` promises
        // that all those bytes are initialised, and a `Copy` type has no cell that could change them.
        Self::from_bytes(unsafe {
            slice::from_raw_parts(ptr::from_ref(value).cast(), size_of::<T>())
        })
    }

    /// Like [`from_struct`](Self::from_struct), for the struct that lies in memory as `bytes`.
    #[inline]
    pub fn from_bytes(bytes: &'a [u8]) -> Self {
        Self(ArgKind::Struct(bytes))
    }

    /// A scalar of a dtype known only at run time.
    #[inline]
    pub fn scalar(value: Scalar) -> Self {
        Self(ArgKind::Scalar(value))
    }
}

impl<T: Element, V> From<T> for Arg<'_, V> {
    #[inline]
    fn from(value: T) -> Self {
        Self::scalar(Scalar::new(value))
    }
}

impl<'a> From<&'a Symbol> for Arg<'a, Value> {
    fn from(symbol: &'a Symbol) -> Self {
        Self(ArgKind::Symbol(symbol))
    }
}

/// The arguments of a launch: a tuple of up to 16 `&Array`s and scalars, one `&Array`, or a slice
/// of [`Arg`]s. A graph takes `&Value`s in place of arrays.
pub trait Args<'a, V: 'a = Array>: Sealed<'a, V> {}

impl<'a, V: 'a, A: Sealed<'a, V>> Args<'a, V> for A {}

/// Other crates cannot name this trait, so they cannot implement [`Args`].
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

/// Lets a reference to each of these types be one argument, or the whole list of arguments.
macro_rules! arrays {
    ($($type:ty)*) => {$(
        impl<'a> From<&'a $type> for Arg<'a, $type> {
            #[inline]
            fn from(array: &'a $type) -> Self {
                Self(ArgKind::Array(array))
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

/// Lets a tuple of this many elements, and every shorter tuple, be a list of arguments.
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

/// If `error` is a backend's refusal of a deleted array, adds which argument of `name` that is.
/// Only the backend can refuse one, since another thread may delete an array at any moment.
#[cold]
pub(crate) fn name_deleted(error: Error, name: &str, position: Option<usize>) -> Error {
    match position {
        Some(position) if error.to_string() == client::deleted().to_string() => {
            error.within(format_args!("argument {position} of `{name}`"))
        }
        _ => error,
    }
}

impl Stream {
    /// Runs `kernel` over `size` items, or another [`Grid`], in place on its arguments.
    ///
    /// The arrays must be on this stream's device, and one that is written must overlap no other.
    /// If the kernel fails, or the work that made one of its inputs has failed, then the future
    /// fails, and so does reading an array that the kernel would have written.
    #[inline]
    pub fn launch<'a>(
        &self,
        kernel: &Kernel,
        size: impl Into<Grid>,
        args: impl Args<'a>,
    ) -> Result<Future> {
        self.launch_with(kernel, size.into(), args.into_args().as_ref())
    }

    /// The body of [`launch`](Self::launch). It is not generic, so it is compiled only once.
    fn launch_with(&self, kernel: &Kernel, grid: Grid, args: &[Arg<'_>]) -> Result<Future> {
        let name = kernel.name();
        let params = kernel.params();
        ensure!(
            kernel.0.client == *self.client(),
            InvalidArgument,
            "`{name}` is a kernel of another client"
        );
        check_count(&kernel.0.signature, args.len())?;

        let mut checked = SmallVec::<[_; 16]>::new();
        let mut has_struct = false;
        for (index, (param, arg)) in params.iter().zip(args).enumerate() {
            let explain = |cause: Error| cause.within(format_args!("argument {index} of `{name}`"));
            let arg = self.check_arg(param, arg, grid, &mut has_struct).map_err(explain)?;
            if !kernel.0.may_overlap {
                check_overlaps(&arg, &checked).map_err(explain)?;
            }
            checked.push(arg);
        }
        if has_struct {
            insert_pieces(args, &mut checked);
        }
        let is_deleted = |arg: &Arg<'_>| matches!(arg.0, ArgKind::Array(it) if it.is_deleted());
        let explain = |error| name_deleted(error, name, args.iter().position(is_deleted));
        if grid.is_empty() {
            // Nothing runs, but a deleted array is as much an error as in any other launch.
            return if args.iter().any(is_deleted) {
                Err(explain(client::deleted()))
            } else {
                Ok(Future::ready())
            };
        }
        let _span = span!("launch", kernel = name);
        let stream = self.backend()?;
        let kernel = &**kernel.0.backend.get()?;
        // SAFETY: the checks above show that the kernel is this client's, that the grid is not
        // empty, and that the arguments match the signature. Every view of an array is aligned for
        // its dtype. The kernel's `Source` was safe code, or has been vouched for.
        self.issue(name, None, || unsafe { stream.launch(kernel, grid, &checked) }).map_err(explain)
    }

    /// Checks one argument against its parameter, and returns it in the form that a backend takes.
    /// For a struct it returns a placeholder, and sets `has_struct`.
    #[inline]
    fn check_arg<'a>(
        &self,
        param: &Param,
        arg: &Arg<'a>,
        grid: Grid,
        has_struct: &mut bool,
    ) -> Result<client::Arg<'a>> {
        match arg.0 {
            ArgKind::Scalar(value) => {
                check_scalar(param, value).map(|()| client::Arg::Scalar(value))
            }
            ArgKind::Struct(bytes) => {
                check_struct(param, bytes.len())?;
                *has_struct = true;
                Ok(client::Arg::Scalar(Scalar::zero(DType::U8)))
            }
            ArgKind::Array(array) => {
                let access = check_array(param, &array.layout().value_type, grid)?;
                let span =
                    if access.writes() { self.destination(array) } else { self.local(array) };
                Ok(client::Arg::Array(span?, access))
            }
            ArgKind::Symbol(_) => unreachable!("a symbol converts only to a graph's argument"),
        }
    }
}

/// Replaces the placeholder of each struct among `args` by the struct's pieces. This comes after
/// the checks, so that their errors count arguments as the caller does.
#[inline(never)]
fn insert_pieces(args: &[Arg<'_>], checked: &mut SmallVec<[client::Arg<'_>; 16]>) {
    for (arg, plain) in args.iter().zip(mem::take(checked)) {
        match arg.0 {
            ArgKind::Struct(bytes) => {
                checked.extend(by_value::split(bytes).map(client::Arg::Scalar));
            }
            _ => checked.push(plain),
        }
    }
}

/// Refuses `arg` if it shares memory with one of the `earlier` arguments, and either is written.
#[inline]
fn check_overlaps(arg: &client::Arg<'_>, earlier: &[client::Arg<'_>]) -> Result<()> {
    let client::Arg::Array(span, access) = arg else { return Ok(()) };
    for (index, other) in earlier.iter().enumerate() {
        if let client::Arg::Array(other_span, other_access) = other
            && overlap(span, other_span)
        {
            check_overlap(*access, index, *other_access)?;
        }
    }
    Ok(())
}
