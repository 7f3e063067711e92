//! Making and reading structs that grow from one version of the API to the next.

/// A struct whose first field, `struct_size`, says how many of its bytes exist.
///
/// # Safety
/// The struct must be `repr(C)`, and must start with that `usize`.
pub unsafe trait Versioned: Sized {}

/// Makes one of this crate's structs with the given fields. `struct_size` is set if there is one,
/// and all other fields are zero. Code that uses this still compiles when the struct gains a field.
///
/// ```
/// use ebbtide_pjrt_sys::{Client_LookupDevice, init};
///
/// let args = init!(Client_LookupDevice { id: 3 });
/// assert!(args.id == 3 && args.device.is_null() && args.struct_size == size_of_val(&args));
/// ```
#[macro_export]
macro_rules! init {
    ($type:path { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        #[allow(unused_mut)]
        let mut made = <$type>::new();
        $(made.$field = $crate::init!(@value $field $($value)?);)*
        made
    }};
    (@value $field:ident) => {
        $field
    };
    (@value $field:ident $value:expr) => {
        $value
    };
}

/// `field!(pointer, Struct, name)` gives a pointer to a field of a [`Versioned`] struct that the
/// other side made, or `None` if that side's version of the struct ends before the field does.
///
/// It makes no reference to the struct, which may be too short for one, and whose outputs may be
/// uninitialised.
///
/// ```
/// use ebbtide_pjrt_sys::{Client_Create, field, init};
///
/// // An older host's arguments end with `client`.
/// let struct_size = std::mem::offset_of!(Client_Create, kv_try_get_callback);
/// let mut args = init!(Client_Create { struct_size, num_options: 2 });
/// // SAFETY: the struct has at least the size that it states.
/// unsafe {
///     assert_eq!(field!(&raw mut args, Client_Create, num_options).map(|it| *it), Some(2));
///     assert!(field!(&raw mut args, Client_Create, client).is_some());
///     assert!(field!(&raw mut args, Client_Create, kv_try_get_callback).is_none());
/// }
/// ```
///
/// # Safety
/// The pointer must lead to a struct that has as many bytes as its `struct_size` says.
#[macro_export]
macro_rules! field {
    ($pointer:expr, $type:ty, $field:ident) => {
        $crate::field_at::<$type, _>($pointer, ::core::mem::offset_of!($type, $field), |it| {
            &it.$field
        })
    };
}

/// Implements [`field!`]. The closure is never called, and only tells the compiler the field's
/// type.
///
/// # Safety
/// `versioned` must point to a struct that has as many bytes as its `struct_size` says.
#[doc(hidden)]
#[inline]
pub unsafe fn field_at<S: Versioned, F>(
    versioned: *mut S,
    offset: usize,
    _field: fn(&S) -> &F,
) -> Option<*mut F> {
    // SAFETY: the caller promises a live struct, and a `Versioned` one starts with its size.
    let struct_size = unsafe { versioned.cast::<usize>().read() };
    (offset + size_of::<F>() <= struct_size).then(|| versioned.wrapping_byte_add(offset).cast())
}
