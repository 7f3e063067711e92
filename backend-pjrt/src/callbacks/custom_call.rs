//! Serves the custom calls that JAX emits for `pure_callback` and `debug.print` on the CPU.
//!
//! XLA calls [`handler`] for each of them. The call's `index` attribute says which of the module's
//! callbacks is meant, and the execution's context leads to the [`CallbackRunner`] that has them.

use std::ffi::CString;
use std::sync::Arc;

use ebbtide_pjrt_sys::{self as sys, Handle, field, init, xla_ffi};
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::{Error, HostArray, Result, ValueType, error};

use super::runner::CallbackRunner;
use crate::api::{call, list};
use crate::ffi_extension::USER_DATA_TYPE;
use crate::types;

/// Owns a `PJRT_ExecuteContext` whose user data is the runner of one execution.
pub(super) struct ExecuteContext {
    runner: Arc<CallbackRunner>,
    handle: Handle<sys::ExecuteContext>,
}

impl ExecuteContext {
    pub(super) fn new(runner: &Arc<CallbackRunner>) -> Result<Self> {
        let _call = NativeCall::begin()?;
        let session = &runner.session;
        let extension = session.library.ffi.as_ref().map_err(Error::clone)?;
        let data = Handle(Arc::as_ptr(runner).cast_mut().cast());
        // SAFETY: the context is new, and belongs to `made`. The handler expects a runner as the
        // user data, and `made` keeps that runner alive for as long as the context.
        unsafe {
            let handle = call!(session.api, ExecuteContext_Create {})?.context;
            let made = Self { runner: runner.clone(), handle };
            extension.add_user_data(handle, data).map(|()| made)
        }
    }

    pub(super) fn handle(&self) -> Handle<sys::ExecuteContext> {
        self.handle
    }
}

impl Drop for ExecuteContext {
    fn drop(&mut self) {
        let api = self.runner.session.api;
        let context = self.handle;
        // SAFETY: `self` owns the context, and is kept until its execution has ended.
        let destroy = |_call| unsafe { call!(api, ExecuteContext_Destroy { context }) };
        let _ = NativeCall::begin().map(destroy);
    }
}

/// The handler that every plugin is given for JAX's callbacks.
///
/// # Safety
/// `frame` must be a call frame that XLA has made, for a call on the CPU.
pub(crate) unsafe extern "C" fn handler(frame: *mut xla_ffi::CallFrame) -> Handle<xla_ffi::Error> {
    // SAFETY: the caller promises a valid frame, so all that it points to is valid during this
    // call. Frames, metadata and tables are read field by field, since an older XLA's may be
    // shorter than our structs. User data of our type is a runner, which outlives the execution.
    unsafe {
        let extension = (*frame).extension_start;
        if !extension.is_null() && (*extension).r#type == xla_ffi::Extension_Type::Metadata {
            let metadata = (*extension.cast::<xla_ffi::Metadata_Extension>()).metadata;
            // Version 0.1 is the first with this call frame, and every later XLA accepts it.
            (*metadata).api_version = init!(xla_ffi::Api_Version { minor_version: 1 });
            (*metadata).traits = 0;
            return Handle::NULL;
        }
        let api = (*frame).api;
        let mut type_id = init!(xla_ffi::TypeId { type_id: USER_DATA_TYPE });
        let mut lookup =
            init!(xla_ffi::ExecutionContext_Get { ctx: (*frame).ctx, type_id: &raw mut type_id });
        let missing = (*api).ExecutionContext_Get.expect("every XLA has it")(&mut lookup);
        if !missing.is_null() {
            return missing;
        }
        let runner = &*lookup.data.0.cast::<CallbackRunner>();
        let Err(error) = runner.note_failure(serve(frame, runner)) else { return Handle::NULL };
        if runner.devices.len() > 1 {
            // If this device stopped, the others would wait for it in their next collective until
            // XLA ended the process. So it goes on with zeros, and the execution fails at its end
            // with the error that the runner has noted.
            for result in buffers((*frame).rets.rets, (*frame).rets.size) {
                if let Ok(len @ 1..) = type_of(result).map(|it| stored_len(&it)) {
                    result.data.write_bytes(0, len);
                }
            }
            return Handle::NULL;
        }
        let message = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
        let mut failure = init!(xla_ffi::Error_Create {
            message: message.as_ptr().cast(),
            errc: xla_ffi::Error_Code::INTERNAL,
        });
        (*api).Error_Create.expect("every XLA has it")(&mut failure)
    }
}

/// Borrows the operands or the results of a call.
///
/// # Safety
/// `first` and `count` must be such a list from a call frame, and that call must outlast `'a`.
unsafe fn buffers<'a>(first: *const Handle, count: i64) -> &'a [&'a xla_ffi::Buffer] {
    // SAFETY: the caller promises a live list. XLA passes only buffers in it, and none is null.
    unsafe { list(first.cast(), count as usize) }
}

/// # Safety
/// `buffer` must be an operand or a result of a running call.
unsafe fn type_of(buffer: &xla_ffi::Buffer) -> Result<ValueType> {
    // SAFETY: while its call runs, a buffer has `rank` dimensions at `dims`.
    types::from_xla(buffer.dtype.0 as i32, unsafe { list(buffer.dims, buffer.rank as usize) })
}

/// The number of bytes in which XLA keeps a value of this type.
fn stored_len(value_type: &ValueType) -> usize {
    let bytes = value_type.size_in_bytes();
    if types::is_packed(value_type.dtype()) { bytes.div_ceil(2) } else { bytes }
}

/// Copies the call's operands, runs its callback, and copies what that returns into the results.
///
/// # Safety
/// `frame` must be that of a running call on the CPU.
unsafe fn serve(frame: *const xla_ffi::CallFrame, runner: &CallbackRunner) -> Result<()> {
    // SAFETY: the caller promises a running call on the CPU. So each buffer is host memory with the
    // stored length of its type, and the runner has checked that each returned array has its result's type.
    unsafe {
        let typed = |buffers: &[&xla_ffi::Buffer]| -> Result<Vec<(ValueType, *mut u8)>> {
            buffers.iter().map(|it| Ok((type_of(it)?, it.data))).collect()
        };
        let index = callback_index(&(*frame).attrs)?;
        let layouts = &runner.callbacks.layouts;

        // A token carries no data, so a callback gets `None` for one and returns nothing for one.
        let mut operands = Vec::new();
        for (value_type, data) in typed(buffers((*frame).args.args, (*frame).args.size))? {
            let at = operands.len();
            let theirs = list(data.cast_const(), stored_len(&value_type));
            let is_packed = types::is_packed(value_type.dtype());
            let fill = |ours: &mut [u8]| {
                layouts.for_each_piece(index, at, &value_type, |to, from, len| {
                    if !is_packed {
                        return ours[to..][..len].copy_from_slice(&theirs[from..][..len]);
                    }
                    for (element, place) in ours[to..][..len].iter_mut().zip(from..) {
                        *element = (theirs[place / 2] >> (place % 2 * 4)) & 0xf;
                    }
                });
                Ok(())
            };
            let copy =
                (!value_type.is_token()).then(|| HostArray::filled(value_type.clone(), fill));
            operands.push(copy.transpose()?);
        }
        let results = typed(buffers((*frame).rets.rets, (*frame).rets.size))?;
        let mut results: Vec<_> = (operands.len()..).zip(results).collect();
        results.retain(|(_, (value_type, _))| !value_type.is_token());
        let expected = results.iter().map(|(_, (value_type, _))| value_type.clone()).collect();

        let returned = runner.invoke(index, device_position(frame, runner), operands, expected)?;
        for (array, (at, (value_type, data))) in returned.iter().zip(results) {
            if value_type.size() == 0 {
                continue;
            }
            let is_packed = types::is_packed(value_type.dtype());
            if is_packed {
                data.write_bytes(0, stored_len(&value_type));
            }
            layouts.for_each_piece(index, at, &value_type, |from, to, len| {
                let ours = &array.as_bytes()[from..][..len];
                if !is_packed {
                    return data.add(to).copy_from_nonoverlapping(ours.as_ptr(), len);
                }
                for (element, place) in ours.iter().zip(to..) {
                    *data.add(place / 2) |= (element & 0xf) << (place % 2 * 4);
                }
            });
        }
    }
    Ok(())
}

/// Reads the attribute `index`, which says which of the module's callbacks a call is for.
///
/// # Safety
/// The attributes must be those of a running call.
unsafe fn callback_index(attributes: &xla_ffi::Attrs) -> Result<usize> {
    let xla_ffi::Attrs { size, types: kinds, names, attrs, .. } = *attributes;
    // SAFETY: while the call runs, each of the three lists has `size` entries. The attribute is
    // read only once it is known to be a scalar of eight bytes.
    unsafe {
        let is_index = |name: &*mut xla_ffi::ByteSpan| list((**name).ptr, (**name).len) == b"index";
        let at = list(names, size as usize).iter().position(is_index);
        let at = at.filter(|&at| *kinds.add(at) == xla_ffi::AttrType::SCALAR);
        let scalar = at.map(|at| *(*attrs.add(at)).0.cast::<xla_ffi::Scalar>());
        let has_eight_bytes = |it: &xla_ffi::Scalar| {
            types::from_xla(it.dtype.0 as i32, &[]).is_ok_and(|it| it.size_in_bytes() == 8)
        };
        let scalar = scalar.filter(has_eight_bytes).ok_or_else(|| {
            error!(InvalidArgument, "a callback's custom call needs an `index` of type ui64")
        })?;
        Ok(scalar.value.cast::<u64>().read_unaligned() as usize)
    }
}

/// The position, among the execution's devices, of the one that makes the call. It is 0 if XLA is
/// too old to tell.
///
/// # Safety
/// `frame` must be that of a running call.
unsafe fn device_position(frame: *const xla_ffi::CallFrame, runner: &CallbackRunner) -> usize {
    // SAFETY: the caller promises a running call, so its context and XLA's table are valid.
    // `field!` checks that the table is long enough to have the function.
    let ordinal = unsafe {
        let mut asked = init!(xla_ffi::DeviceOrdinal_Get { ctx: (*frame).ctx, device_ordinal: -1 });
        if runner.devices.len() > 1
            && let Some(entry) = field!((*frame).api.cast_mut(), xla_ffi::Api, DeviceOrdinal_Get)
            && let Some(get_ordinal) = *entry
        {
            get_ordinal(&mut asked);
        }
        asked.device_ordinal
    };
    let devices = &runner.session.devices;
    runner.devices.iter().position(|&device| devices[device].ordinal == ordinal).unwrap_or(0)
}
