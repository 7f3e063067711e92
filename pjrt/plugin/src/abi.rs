//! The boundary with C: arguments, handles, and the macros that fill in the table.
//!
//! Note [The host's promise]: whoever calls a function of the table has promised to keep that
//! function's contract. Its inputs are initialised, its handles are live objects of this plugin,
//! and its pointers are valid for the lengths beside them. An [`Args`] exists only during such a
//! call, so code that has one may rely on all this. What can be checked is checked anyway: null
//! pointers, sizes, and the types and devices of buffers.

use std::{ptr, slice};

use ebbtide::Result;
use ebbtide_pjrt_sys::{self as sys, Handle, Versioned};
use ebbtide_runtime_core::{catch_panic, ensure, error};

use crate::error::to_handle;

/// The arguments of one call. The host's version of the struct may be shorter than ours, and its
/// outputs may be uninitialised, so fields are reached one by one, with `input!` and `output!`.
pub(crate) struct Args<A>(*mut A);

impl<A: Versioned + Default> Args<A> {
    /// # Safety
    /// `args` must not be null, and its host must keep PJRT's contract for as long as the result
    /// is used. See Note [The host's promise].
    pub(crate) unsafe fn new(args: *mut A) -> Self {
        Self(args)
    }

    /// The address of a field, or `None` if the host's struct ends before it.
    #[inline]
    fn locate<F>(&self, field: impl Fn(&A) -> &F) -> Option<*mut F> {
        let ours = A::default();
        let offset = ptr::from_ref(field(&ours)).addr() - ptr::from_ref(&ours).addr();
        // SAFETY: the struct is alive, and a `Versioned` one starts with its size.
        let size = unsafe { self.0.cast::<usize>().read() };
        (offset + size_of::<F>() <= size).then(|| self.0.wrapping_byte_add(offset).cast())
    }

    /// Reads a field. One that the host's struct lacks reads as zero.
    ///
    /// # Safety
    /// The field must be an input.
    #[inline]
    pub(crate) unsafe fn get<F: Copy>(&self, field: impl Fn(&A) -> &F) -> F {
        match self.locate(&field) {
            // SAFETY: the field lies within the struct, and the host has initialised each input.
            Some(address) => unsafe { address.read() },
            None => *field(&A::default()),
        }
    }

    /// Writes a field, if the host's struct has it.
    #[inline]
    pub(crate) fn set<F: Copy>(&self, field: impl Fn(&A) -> &F, value: F) {
        if let Some(address) = self.locate(field) {
            // SAFETY: the field lies within the struct, which the host lends to this call alone.
            unsafe { address.write(value) };
        }
    }
}

/// `input!(args.name)` is [`Args::get`] of that field.
macro_rules! input {
    ($args:ident . $field:ident) => {
        $args.get(|it| &it.$field)
    };
}

/// `output!(args.name = value)` is [`Args::set`] of that field.
macro_rules! output {
    ($args:ident . $field:ident = $value:expr) => {
        $args.set(|it| &it.$field, $value)
    };
}

/// One of PJRT's opaque types, and the object that its handles point to.
pub(crate) trait Opaque {
    type Object: Send + Sync;
}

/// Makes a handle that owns `object`, for the host to destroy.
#[inline]
pub(crate) fn give<T: Opaque>(object: T::Object) -> Handle<T> {
    Handle(Box::into_raw(Box::new(object)).cast())
}

/// Makes a handle to an object that something else owns.
#[inline]
pub(crate) fn lend<T: Opaque>(object: *const T::Object) -> Handle<T> {
    Handle(object.cast_mut().cast())
}

/// The object behind a handle. A null handle is an error.
///
/// # Safety
/// The handle must be null, or come from [`give`] or [`lend`] and stay alive for `'a`.
#[inline]
pub(crate) unsafe fn borrow<'a, T: Opaque>(handle: Handle<T>) -> Result<&'a T::Object> {
    // SAFETY: the caller promises that a handle which is not null points to a live object.
    unsafe { handle.0.cast::<T::Object>().as_ref() }.ok_or_else(|| {
        let name = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
        error!(InvalidArgument, "a PJRT_{name} is needed, but the pointer is null")
    })
}

/// Takes back the object behind a handle, unless that is null.
///
/// # Safety
/// The handle must be null or come from [`give`], and must not be used again.
#[inline]
pub(crate) unsafe fn take<T: Opaque>(handle: Handle<T>) -> Option<T::Object> {
    // SAFETY: the caller promises that the handle is a box which nobody else will free.
    (!handle.is_null()).then(|| *unsafe { Box::from_raw(handle.0.cast::<T::Object>()) })
}

/// A [`sys::Deleter`] for bytes that were given to the host.
///
/// # Safety
/// As for [`take`].
pub(crate) unsafe extern "C" fn free_bytes<T: Opaque<Object = Vec<u8>>>(handle: Handle<T>) {
    // SAFETY: the caller makes the promise that `take` needs.
    drop(unsafe { take(handle) });
}

/// A list of the host's. Its pointer may be null only if it is empty.
///
/// # Safety
/// Unless it is null, `first` must point to `len` elements that stay unchanged for `'a`.
#[inline]
pub(crate) unsafe fn list<'a, T>(first: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    ensure!(!first.is_null(), InvalidArgument, "a list has {len} entries, but its pointer is null");
    // SAFETY: the caller vouches for the elements.
    Ok(unsafe { slice::from_raw_parts(first, len) })
}

/// A copy of a text of the host's.
///
/// # Safety
/// As for [`list`].
pub(crate) unsafe fn text(first: *const u8, len: usize) -> Result<String> {
    // SAFETY: the caller makes the promise that `list` needs.
    Ok(String::from_utf8_lossy(unsafe { list(first, len) }?).into_owned())
}

/// Serves one call. An error or a panic of `function` becomes a PJRT error.
///
/// # Safety
/// `args` must be null, or be as [`Args::new`] requires.
#[inline]
pub(crate) unsafe fn enter<A: Versioned + Default>(
    args: *mut A,
    function: impl FnOnce(Args<A>) -> Result<()>,
) -> Handle<sys::Error> {
    let serve = || {
        ensure!(!args.is_null(), InvalidArgument, "the pointer to the arguments is null");
        // SAFETY: the pointer is not null, and the caller promises the rest.
        function(unsafe { Args::new(args) })
    };
    let as_error = |message| Err(error!(Driver, "Ebbtide has panicked, which is a bug: {message}"));
    to_handle(catch_panic(serve).unwrap_or_else(as_error))
}

/// Puts functions that take an [`Args`] in the table.
macro_rules! functions {
    ($api:ident: $($name:ident => $function:expr,)*) => {$({
        unsafe extern "C" fn entry(
            args: *mut ebbtide_pjrt_sys::$name,
        ) -> ebbtide_pjrt_sys::Handle<ebbtide_pjrt_sys::Error> {
            let function: fn($crate::abi::Args<ebbtide_pjrt_sys::$name>) -> ebbtide::Result<()> =
                $function;
            // SAFETY: only the host calls this. See Note [The host's promise].
            unsafe { $crate::abi::enter(args, function) }
        }
        $api.$name = Some(entry);
    })*};
}

/// Puts functions in the table whose one input is a handle. In `Name(field) { output: value }`, the
/// values may use `field`, which is the object behind that handle.
macro_rules! getters {
    ($api:ident: $($name:ident($object:ident) { $($output:ident: $value:expr),* $(,)? })*) => {
        functions! { $api: $($name => |args| {
            // SAFETY: the handle is an input, and is alive. See Note [The host's promise].
            #[allow(unused_variables, reason = "some answers are the same for every object")]
            let $object = unsafe { $crate::abi::borrow(input!(args.$object)) }?;
            $(output!(args.$output = $value);)*
            Ok(())
        },)* }
    };
}

/// Puts functions in the table that free the object whose handle is in the named field.
macro_rules! destructors {
    ($api:ident: $($name:ident($object:ident))*) => {
        functions! { $api: $($name => |args| {
            // SAFETY: the handle is an input, which the host owns and now gives up.
            drop(unsafe { $crate::abi::take(input!(args.$object)) });
            Ok(())
        },)* }
    };
}

#[cfg(test)]
mod tests {
    use ebbtide_pjrt_sys::init;

    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        let mut args = init!(sys::Plugin_Initialize {});
        // SAFETY: the arguments are whole, and the error is taken once.
        let failure = unsafe { take(enter(&raw mut args, |_| panic!("on purpose"))) }.unwrap();
        assert_eq!(failure.code, sys::Error_Code::INTERNAL);
        assert!(failure.message.ends_with("on purpose"));
    }

    #[test]
    fn fields_past_an_older_hosts_struct_are_neither_read_nor_written() {
        let struct_size = std::mem::offset_of!(sys::Client_LookupDevice, id);
        let mut theirs = init!(sys::Client_LookupDevice { struct_size, id: 7 });
        // SAFETY: the struct is longer than it says, and `id` is an input.
        unsafe {
            let args = Args::new(&raw mut theirs);
            assert_eq!(input!(args.id), 0);
            output!(args.id = 8);
        }
        assert_eq!(theirs.id, 7);
    }
}
