//! Calls the functions in a plugin's table, and turns the plugin's errors into Ebbtide's.

use std::mem::offset_of;
use std::{iter, ptr, slice};

use ebbtide_pjrt_sys::{self as sys, Arguments, Error_Code, Handle, init};
use ebbtide_runtime_core::{Error, ErrorKind, Result, ensure, error};

/// The oldest minor version of the C API whose table is laid out as `ebbtide-pjrt-sys` declares.
const OLDEST_MINOR_VERSION: i32 = 57;

/// Calls a function of the plugin with these fields of its arguments set, and the rest zero. It
/// returns the arguments, in which the plugin has set the outputs. See [`Api::call`] for safety.
macro_rules! call {
    ($api:expr, $function:ident { $($fields:tt)* }) => {
        $api.call(::ebbtide_pjrt_sys::init!(::ebbtide_pjrt_sys::$function { $($fields)* }))
    };
}
pub(crate) use call;

/// For a function that a plugin need not support: turns the error `Unsupported` into `None`.
pub(crate) fn optional<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
        other => other.map(Some),
    }
}

/// A plugin's table of functions. Plugins are never unloaded, so it is always valid.
#[derive(Clone, Copy)]
pub(crate) struct Api {
    table: Handle<sys::Api>,
    pub(crate) minor_version: i32,
}

/// Arguments with spare room behind them. A newer plugin may write outputs that were added after
/// our version of the struct, without looking at `struct_size`.
#[repr(C)]
struct PaddedArguments<A> {
    arguments: A,
    padding: [usize; 8],
}

/// Borrows a list that C code gives as a pointer and a length. A null pointer is an empty list.
///
/// # Safety
/// Unless it is null, `first` must point to `len` values that outlive `'a`.
pub(crate) unsafe fn list<'a, T>(first: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller promises `len` live values behind a pointer that is not null.
    if first.is_null() { &[] } else { unsafe { slice::from_raw_parts(first, len) } }
}

/// Copies a text that C code gives as a pointer and a length.
///
/// # Safety
/// Unless it is null, `first` must point to `len` bytes.
pub(crate) unsafe fn text(first: *const u8, len: usize) -> String {
    // SAFETY: the caller promises the bytes, and they are copied before this returns.
    String::from_utf8_lossy(unsafe { list(first, len) }).into_owned()
}

/// Boxes `value` as the `user_arg` of a callback, which gets it back with [`from_user_arg`].
pub(crate) fn into_user_arg<T: Send>(value: T) -> Handle {
    Handle(Box::into_raw(Box::new(value)).cast())
}

/// # Safety
/// `user_arg` must have come from [`into_user_arg`] with a `T`, and must not be used again.
pub(crate) unsafe fn from_user_arg<T>(user_arg: Handle) -> T {
    // SAFETY: the caller promises that this is a `Box<T>` which nobody else will free.
    *unsafe { Box::from_raw(user_arg.0.cast()) }
}

/// A [`sys::DataDeleter`] that drops its `user_arg`, which is the owner of the data.
///
/// # Safety
/// `owner` must have come from [`into_user_arg`] with a `T`, and must not be used again.
pub(crate) unsafe extern "C" fn drop_owner<T>(_data: *mut u8, owner: Handle) {
    // SAFETY: the caller makes the same promise that `from_user_arg` needs.
    drop(unsafe { from_user_arg::<T>(owner) });
}

impl Api {
    /// Checks the table's size and version.
    ///
    /// # Safety
    /// `table` must be what `GetPjrtApi` returned, in a library that is never unloaded.
    pub(crate) unsafe fn new(table: *const sys::Api) -> Result<Self> {
        ensure!(!table.is_null(), Unavailable, "its GetPjrtApi returned nothing");
        // SAFETY: every version of the table starts with its size.
        let size = unsafe { table.cast::<usize>().read() };
        ensure!(
            size >= offset_of!(sys::Api, Error_Destroy),
            Unavailable,
            "its table has {size} bytes, too few for a version"
        );
        // SAFETY: the size shows that the table has all that comes before its first function.
        let sys::Api_Version { major_version, minor_version, .. } =
            unsafe { (*table).pjrt_api_version };
        ensure!(
            major_version == 0 && minor_version >= OLDEST_MINOR_VERSION,
            Unavailable,
            "it has version {major_version}.{minor_version} of the PJRT C API; \
             use a plugin with version 0.{OLDEST_MINOR_VERSION} or a later 0.x"
        );
        let api = Self { table: Handle(table.cast_mut()), minor_version };
        // Without these, no error could be reported and no work awaited.
        api.function::<sys::Error_Destroy>()?;
        api.function::<sys::Error_Message>()?;
        api.function::<sys::Event_OnReady>()?;
        Ok(api)
    }

    /// The table's address, which identifies the plugin.
    pub(crate) fn address(self) -> usize {
        self.table.0.addr()
    }

    #[inline]
    fn function<A: Arguments>(self) -> Result<A::Function> {
        // SAFETY: the table is a loaded plugin's own, so it has the size that it states.
        let found = unsafe { A::function(self.table.0) };
        found.ok_or_else(|| error!(Unsupported, "the PJRT plugin has no {}", A::NAME))
    }

    /// Finds the extension of this type, if the plugin has one that is no smaller than `T`.
    pub(crate) fn extension<T>(self, kind: sys::Extension_Type) -> Option<*const T> {
        // SAFETY: `new` has checked that the table is long enough to have this field.
        let first = unsafe { (*self.table.0).extension_start };
        // SAFETY: each link is null, or leads to a node that lives as long as the table.
        let follow = |link: *mut sys::Extension_Base| unsafe { link.as_ref() };
        let mut all = iter::successors(follow(first), |it| follow(it.next));
        let found = all.find(|it| it.r#type == kind && it.struct_size >= size_of::<T>());
        found.map(|it| ptr::from_ref(it).cast())
    }

    /// Calls the function that takes these arguments, and returns them with its outputs. The error
    /// is `Unsupported` if the plugin lacks the function.
    ///
    /// # Safety
    /// The arguments must keep their function's contract: their handles are live objects of this
    /// plugin, and their pointers are valid for as long as the function uses them.
    #[inline]
    pub(crate) unsafe fn call<A>(self, arguments: A) -> Result<A>
    where
        A: Arguments<Function = sys::Function<A>>,
    {
        let function = self.function::<A>()?;
        let mut padded = PaddedArguments { arguments, padding: [0; 8] };
        // SAFETY: the caller promises valid arguments, and a returned error belongs to this call.
        unsafe { self.check(function((&raw mut padded).cast())) }.map(|()| padded.arguments)
    }

    /// Turns what a function of the plugin returned into a `Result`.
    ///
    /// # Safety
    /// `error` must be null, or an error of this plugin that is not used again.
    #[inline]
    pub(crate) unsafe fn check(self, error: Handle<sys::Error>) -> Result<()> {
        // SAFETY: the error is not null, and the caller gives it up.
        if error.is_null() { Ok(()) } else { Err(unsafe { self.consume(error) }) }
    }

    /// Copies the code and the message of a plugin's error, and destroys that error.
    ///
    /// # Safety
    /// `error` must be an error of this plugin that is not used again.
    #[cold]
    unsafe fn consume(self, error: Handle<sys::Error>) -> Error {
        let mut said = init!(sys::Error_Message { error });
        let mut coded = init!(sys::Error_GetCode { error });
        // SAFETY: the caller gives up a live error, which is destroyed only after its message has
        // been copied. If asking for the code fails too, the code stays zero.
        let message = unsafe {
            let _ = self.function::<sys::Error_Message>().map(|it| it(&mut said));
            let message = text(said.message, said.message_size);
            let _ = self.function::<sys::Error_GetCode>().map(|it| it(&mut coded));
            let mut destroy = init!(sys::Error_Destroy { error });
            let _ = self.function::<sys::Error_Destroy>().map(|it| it(&mut destroy));
            message
        };
        let kind = match coded.code {
            Error_Code::CANCELLED => ErrorKind::Cancelled,
            Error_Code::INVALID_ARGUMENT | Error_Code::OUT_OF_RANGE => ErrorKind::InvalidArgument,
            Error_Code::RESOURCE_EXHAUSTED => ErrorKind::OutOfMemory,
            Error_Code::UNIMPLEMENTED => ErrorKind::Unsupported,
            Error_Code::UNAVAILABLE => ErrorKind::Unavailable,
            _ => ErrorKind::Driver,
        };
        Error::new(kind, format!("the PJRT plugin reports: {}", message.trim_end()))
    }
}
