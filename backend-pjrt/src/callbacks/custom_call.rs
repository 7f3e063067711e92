//! The custom calls that JAX makes for its callbacks, through PJRT's FFI extension. The layouts are
//! those of `pjrt_c_api_ffi_extension.h` and `xla/ffi/api/c_api.h`.

use std::ffi::CString;
use std::ptr;
use std::sync::Arc;

use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::{Error, ErrorKind, HostArray, Result, ValueType, ensure, error};

use super::Caller;
use crate::api::{Api, call, list};
use crate::sys::{self, Handle};
use crate::types;

pub(crate) const TARGETS: [&str; 2] =
    ["xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback"];

const EXTENSION: u32 = 5;
const METADATA: u32 = 1;
const SCALAR: u32 = 3;
const INTERNAL: u32 = 13;

type Function<A> = Option<unsafe extern "C" fn(*mut A) -> Handle>;

/// Arguments that start with their size and a list of extensions.
#[repr(C)]
struct Sized<T>(usize, Handle, T);

fn sized<T>(fields: T) -> Sized<T> {
    Sized(size_of::<Sized<T>>(), Handle::default(), fields)
}

#[repr(C)]
struct Text(*const u8, usize);

impl Text {
    fn of(text: &'static str) -> Self {
        Self(text.as_ptr(), text.len())
    }
}

#[repr(C)]
struct Extension {
    base: sys::Extension_Base,
    register_type: Function<Sized<Type>>,
    add_user_data: Function<Sized<UserData>>,
    register_handler: Function<std::ffi::c_void>,
}

#[repr(C)]
struct Type {
    name: Text,
    id: i64,
    /// A deleter and two functions that are reserved.
    info: &'static [Option<sys::Deleter>; 3],
}

#[repr(C)]
struct UserData {
    context: Handle,
    type_id: i64,
    data: *const Caller,
    /// Only older plugins have it.
    deleter: Option<sys::Deleter>,
}

/// In early plugins with version 2 of the extension `Typed` is an `i32`, and in later ones it is nothing.
#[repr(C)]
struct Handler<Typed> {
    struct_size: usize,
    target: Text,
    typed: Typed,
    handler: unsafe extern "C" fn(*const Frame) -> Handle,
    platform: Text,
    traits: u32,
}

impl<Typed> Handler<Typed> {
    fn new(target: &'static str, typed: Typed) -> Self {
        let (target, platform) = (Text::of(target), Text::of("Host"));
        Self { struct_size: size_of::<Self>(), target, typed, handler, platform, traits: 0 }
    }
}

#[repr(C)]
struct Frame {
    struct_size: usize,
    extension: *const MetadataExtension,
    api: *const Runtime,
    context: Handle,
    stage: u32,
    operands: Sized<Values>,
    results: Sized<Values>,
    attributes: Sized<Attributes>,
}

#[repr(C)]
struct MetadataExtension(sys::Extension_Base, *mut Metadata);

#[repr(C)]
struct Metadata(usize, sys::Api_Version, u32);

#[repr(C)]
struct Values {
    count: usize,
    kinds: *const u32,
    buffers: *const &'static Sized<Buffer>,
}

#[repr(C)]
struct Buffer {
    element: i32,
    data: *mut u8,
    rank: usize,
    dims: *const i64,
}

#[repr(C)]
struct Attributes {
    count: usize,
    kinds: *const u32,
    names: *const &'static Text,
    values: *const *const Scalar,
}

#[repr(C)]
struct Scalar(i32, *const u8);

#[repr(C)]
struct Runtime {
    struct_size: usize,
    extensions: Handle,
    version: sys::Api_Version,
    internal: Handle,
    create_error: unsafe extern "C" fn(*mut Sized<Failure>) -> Handle,
    unused: [Handle; 5],
    user_data: unsafe extern "C" fn(*mut Sized<Lookup>) -> Handle,
    also_unused: [Handle; 10],
    device_ordinal: unsafe extern "C" fn(*mut Sized<Ordinal>) -> Handle,
}

#[repr(C)]
struct Failure(*const std::ffi::c_char, u32);

#[repr(C)]
struct Lookup(Handle, *const i64, *const Caller);

#[repr(C)]
struct Ordinal(Handle, i32);

/// Names the type of [`Caller`] in every plugin. It is far from the small ids that XLA hands out.
static TYPE_ID: i64 = i64::from_be_bytes(*b"ebbtide1");

/// A plugin that has our handler.
pub(crate) struct Ffi(unsafe extern "C" fn(*mut Sized<UserData>) -> Handle);

impl Ffi {
    pub(crate) fn new(api: Api) -> Result<Self> {
        unsafe extern "C" fn leave_alone(_: Handle) {}
        // SAFETY: the extension of this type starts with these fields.
        let extension = api.extension::<Extension>(EXTENSION).map(|it| unsafe { &*it });
        let functions = extension
            .and_then(|it| Some((it.register_type?, it.add_user_data?, it.register_handler?)));
        let (register_type, add_user_data, register_handler) = functions.ok_or_else(|| {
            error!(Unsupported, "the PJRT plugin has no FFI extension, which such callbacks need")
        })?;
        let (name, id) = (Text::of("ebbtide.callbacks"), TYPE_ID);
        let mut registration = sized(Type { name, id, info: &[Some(leave_alone), None, None] });
        // SAFETY: the arguments have the layouts of the extension's header, and point to statics.
        unsafe {
            api.check(register_type(&raw mut registration))?;
            for target in TARGETS {
                // The extension does not tell its version, but one that wants the longer arguments
                // refuses the shorter by their size.
                let (mut short, mut long) = (Handler::new(target, ()), Handler::new(target, 1i32));
                match api.check(register_handler((&raw mut short).cast())) {
                    Err(error) if error.kind() == ErrorKind::InvalidArgument => {
                        api.check(register_handler((&raw mut long).cast())).map_err(|_| error)?;
                    }
                    result => result?,
                }
            }
        }
        Ok(Self(add_user_data))
    }
}

/// A `PJRT_ExecuteContext` that leads the handler to an execution's callbacks.
pub(super) struct Context(Arc<Caller>, Handle);

impl Context {
    pub(super) fn new(caller: &Arc<Caller>) -> Result<Self> {
        let (_call, session) = (NativeCall::begin()?, &caller.session);
        let add = session.plugin.0.ffi.as_ref().map_err(Error::clone)?.0;
        let (type_id, data) = (TYPE_ID, Arc::as_ptr(caller));
        // SAFETY: the context is ours, and keeps the caller alive.
        unsafe {
            let made = Self(caller.clone(), call!(session.api, ExecuteContext_Create {})?.context);
            let mut user_data = sized(UserData { context: made.1, type_id, data, deleter: None });
            session.api.check(add(&raw mut user_data)).map(|()| made)
        }
    }

    pub(super) fn handle(&self) -> Handle {
        self.1
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it is ours, and its execution has ended.
        let destroy = |_call| unsafe {
            call!(self.0.session.api, ExecuteContext_Destroy { context: self.1 })
        };
        let _ = NativeCall::begin().map(destroy);
    }
}

/// # Safety
/// `frame` is a valid call frame.
unsafe extern "C" fn handler(frame: *const Frame) -> Handle {
    // SAFETY: the caller's promise. The user data of our type is a caller that outlives the call.
    unsafe {
        let frame = &*frame;
        if let Some(MetadataExtension(_, metadata)) =
            frame.extension.as_ref().filter(|it| it.0.r#type == METADATA)
        {
            // The first version with this call frame, which every later runtime accepts.
            (**metadata).1 = sys::Api_Version { minor_version: 1, ..Default::default() };
            (**metadata).2 = 0;
            return Handle::default();
        }
        let (type_id, runtime) = (TYPE_ID, frame.api);
        let mut lookup = sized(Lookup(frame.context, &raw const type_id, ptr::null()));
        let missing = ((*runtime).user_data)(&raw mut lookup);
        if !missing.0.is_null() {
            return missing;
        }
        let caller = &*lookup.2.2;
        let Err(error) = caller.note(serve(frame, caller)) else { return Handle::default() };
        if caller.devices.len() > 1 {
            // The other devices would wait for this one in a collective until XLA ends the process. So
            // it goes on with zeros, and the noted failure is the execution's.
            for Sized(_, _, it) in list(frame.results.2.buffers, frame.results.2.count) {
                let of = types::from_xla(it.element, list(it.dims, it.rank));
                if let Ok(len @ 1..) = of.map(|of| of.size_in_bytes()) {
                    it.data.write_bytes(0, len);
                }
            }
            return Handle::default();
        }
        let message = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
        ((*runtime).create_error)(&mut sized(Failure(message.as_ptr(), INTERNAL)))
    }
}

/// # Safety
/// `frame` is that of a running call on the CPU.
unsafe fn serve(frame: &Frame, caller: &Caller) -> Result<()> {
    // SAFETY: the caller's promise. Each buffer has the size of its type.
    unsafe {
        let buffers = |values: &Values| -> Result<Vec<(ValueType, *mut u8)>> {
            let typed =
                |it: &Buffer| Ok((types::from_xla(it.element, list(it.dims, it.rank))?, it.data));
            list(values.buffers, values.count).iter().map(|it| typed(&it.2)).collect()
        };
        let (callback, layouts) = (index(&frame.attributes.2)?, &caller.callbacks.layouts);
        let copy = |(at, (value_type, data)): (usize, (ValueType, *mut u8))| {
            let theirs = list(data.cast_const(), value_type.size_in_bytes());
            let fill = |ours: &mut [u8]| {
                layouts.for_each_piece((callback, at), &value_type, |to, from, len| {
                    ours[to..][..len].copy_from_slice(&theirs[from..][..len]);
                });
                Ok(())
            };
            (!value_type.is_token())
                .then(|| HostArray::filled(value_type.clone(), fill))
                .transpose()
        };
        let operands = buffers(&frame.operands.2)?.into_iter().enumerate().map(copy);
        let operands: Vec<_> = operands.collect::<Result<_>>()?;
        let mut results: Vec<_> = (operands.len()..).zip(buffers(&frame.results.2)?).collect();
        results.retain(|(_, (value_type, _))| !value_type.is_token());
        let expected = results.iter().map(|(_, (value_type, _))| value_type.clone()).collect();
        let returned = caller.invoke((callback, position(frame, caller)), operands, expected)?;
        for (array, (at, (value_type, data))) in returned.iter().zip(results) {
            layouts.for_each_piece((callback, at), &value_type, |from, to, len| {
                if len > 0 {
                    data.add(to).copy_from_nonoverlapping(array.as_bytes()[from..].as_ptr(), len);
                }
            });
        }
    }
    Ok(())
}

/// # Safety
/// The attributes are those of a running call.
unsafe fn index(attributes: &Attributes) -> Result<usize> {
    let Attributes { count, kinds, names, values } = *attributes;
    // SAFETY: the caller's promise, and the kind and the element type are checked first.
    unsafe {
        let at = list(names, count).iter().position(|name| list(name.0, name.1) == b"index");
        let scalar = at.filter(|&at| *kinds.add(at) == SCALAR).map(|at| &**values.add(at));
        let is_wide =
            |it: &&Scalar| types::from_xla(it.0, &[]).is_ok_and(|it| it.size_in_bytes() == 8);
        let found = scalar.filter(is_wide);
        ensure!(
            found.is_some(),
            InvalidArgument,
            "a callback's custom call needs an `index` of type ui64"
        );
        Ok(found.map_or(0, |it| it.1.cast::<u64>().read_unaligned() as usize))
    }
}

/// Which of the execution's devices makes the call.
///
/// # Safety
/// `frame` is that of a running call.
unsafe fn position(frame: &Frame, caller: &Caller) -> usize {
    let mut asked = sized(Ordinal(frame.context, -1));
    // SAFETY: the caller's promise, and the table is long enough to have the function.
    unsafe {
        if caller.devices.len() > 1 && (*frame.api).struct_size >= size_of::<Runtime>() {
            ((*frame.api).device_ordinal)(&raw mut asked);
        }
    }
    let ordinal = |device: &usize| caller.session.devices[*device].ordinal;
    caller.devices.iter().position(|device| ordinal(device) == asked.2.1).unwrap_or(0)
}
