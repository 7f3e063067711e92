//! Registers our handler for custom calls with a plugin, through PJRT's FFI extension.
//!
//! The handler itself is in `callbacks::custom_call`. It is registered once, when the plugin is
//! loaded, and finds the callbacks of each execution in the user data of that execution's context.

use ebbtide_pjrt_sys::ffi_extension::{
    Extension, Register_Handler, Register_Handler_V2, Type_Info, Type_Register, UserData,
    UserData_Add,
};
use ebbtide_pjrt_sys::{self as sys, Handle, init, xla_ffi};
use ebbtide_runtime_core::{ErrorKind, Result, error};

use crate::api::Api;
use crate::source::CALLBACK_TARGETS;

/// The id of our type of user data in every plugin. It is far from the small ids that XLA hands
/// out.
pub(crate) const USER_DATA_TYPE: i64 = i64::from_be_bytes(*b"ebbtide1");
const USER_DATA_NAME: &str = "ebbtide.callbacks";
/// XLA's name for the CPU.
const PLATFORM: &str = "Host";

/// The deleter of our user data. It does nothing, because the plugin only borrows that data.
unsafe extern "C" fn delete_nothing(_: Handle) {}
static TYPE_INFO: Type_Info = init!(Type_Info { deleter: Some(delete_nothing) });

/// The FFI extension of a plugin that has accepted our handler.
pub(crate) struct FfiExtension {
    api: Api,
    user_data_add: sys::Function<UserData_Add>,
}

impl FfiExtension {
    /// Registers our type of user data, and `handler` for each of the [`CALLBACK_TARGETS`].
    pub(crate) fn register(api: Api, handler: xla_ffi::Handler) -> Result<Self> {
        let extension = api.extension::<Extension>(sys::Extension_Type::FFI);
        // SAFETY: the extension has the right type and is large enough, and is never freed.
        let extension = extension.map(|it| unsafe { &*it });
        let functions = extension
            .and_then(|it| Some((it.type_register?, it.user_data_add?, it.register_handler?)));
        let (type_register, user_data_add, register_handler) = functions.ok_or_else(|| {
            error!(Unsupported, "the PJRT plugin has no FFI extension, which such callbacks need")
        })?;
        let mut our_type = init!(Type_Register {
            type_name: USER_DATA_NAME.as_ptr(),
            type_name_size: USER_DATA_NAME.len(),
            type_id: USER_DATA_TYPE,
            type_info: &raw const TYPE_INFO,
        });
        // SAFETY: the arguments point only to statics, and the error belongs to this call.
        unsafe { api.check(type_register(&mut our_type)) }?;
        for target in CALLBACK_TARGETS {
            let mut current = init!(Register_Handler {
                target_name: target.as_ptr(),
                target_name_size: target.len(),
                handler: Some(handler),
                platform_name: PLATFORM.as_ptr(),
                platform_name_size: PLATFORM.len(),
            });
            let mut older = init!(Register_Handler_V2 {
                target_name: target.as_ptr(),
                target_name_size: target.len(),
                api_version: 1,
                handler: Some(handler),
                platform_name: PLATFORM.as_ptr(),
                platform_name_size: PLATFORM.len(),
            });
            // SAFETY: the arguments point only to statics. The extension does not tell its version,
            // but a plugin that wants the older, longer arguments refuses the current ones by their
            // size, before it reads them.
            unsafe {
                match api.check(register_handler(&mut current)) {
                    Err(error) if error.kind() == ErrorKind::InvalidArgument => {
                        api.check(register_handler((&raw mut older).cast())).map_err(|_| error)?;
                    }
                    result => result?,
                }
            }
        }
        Ok(Self { api, user_data_add })
    }

    /// Makes `data` what the handler finds in the executions that are given `context`.
    ///
    /// # Safety
    /// `context` must be a live context of this plugin. `data` must point to what the handler
    /// expects, and must outlive those executions.
    pub(crate) unsafe fn add_user_data(
        &self,
        context: Handle<sys::ExecuteContext>,
        data: Handle,
    ) -> Result<()> {
        let user_data = init!(UserData { type_id: USER_DATA_TYPE, data });
        let mut arguments = init!(UserData_Add { context, user_data });
        // SAFETY: the caller promises a live context, and the error belongs to this call.
        unsafe { self.api.check((self.user_data_add)(&mut arguments)) }
    }
}
