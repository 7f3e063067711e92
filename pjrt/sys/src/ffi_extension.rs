//! PJRT's FFI extension, through which a host registers [handlers](xla_ffi::Handler) for custom
//! calls, and passes its own data to them.
//!
//! Names are those of `pjrt_c_api_ffi_extension.h` without `PJRT_FFI_`. The layouts are those of
//! the extension's version 3, and each struct says how version 2 differs. A plugin does not tell
//! which version it has, but it refuses arguments that are shorter than it expects.

use std::ffi::c_void;

use crate::{Deleter, ExecuteContext, Extension_Base, Function, Handle, xla_ffi};

declare! {
    /// The node of type [`Extension_Type::FFI`](crate::Extension_Type::FFI) in a table's list of
    /// extensions. Early plugins have a shorter one, so check `base.struct_size` first.
    plain Extension {
        base: Extension_Base,
        type_register: Option<Function<Type_Register>>,
        user_data_add: Option<Function<UserData_Add>>,
        register_handler: Option<Function<Register_Handler>>,
    }

    /// What XLA can do with values of a registered type. Only `deleter` is in use, and the other
    /// two fields are reserved.
    plain Type_Info {
        deleter: Option<Deleter<c_void>>,
        serialize: Option<unsafe extern "C" fn()>,
        deserialize: Option<unsafe extern "C" fn()>,
    }

    /// Registers a type of user data under a name. If `type_id` is 0, XLA chooses the id and stores
    /// it there. Version 2 has no `type_info`.
    arguments Type_Register {
        type_name: *const u8,
        type_name_size: usize,
        /// Input and output.
        type_id: i64,
        type_info: *const Type_Info,
    }

    /// A pointer of the host's, and its registered type. Only version 2 has `deleter`, which it
    /// calls, unless it is null, when the context is destroyed.
    plain UserData {
        type_id: i64,
        data: Handle,
        deleter: Option<Deleter<c_void>>,
    }

    /// Adds user data to a context, where handlers find it with [`xla_ffi::ExecutionContext_Get`].
    arguments UserData_Add {
        context: Handle<ExecuteContext>,
        user_data: UserData,
    }

    /// Registers the handler of the custom calls named `target_name`, on a platform such as `Host`.
    /// `traits` is a set of bits, and 0 promises nothing about the handler.
    versioned Register_Handler {
        target_name: *const u8,
        target_name_size: usize,
        handler: Option<xla_ffi::Handler>,
        platform_name: *const u8,
        platform_name_size: usize,
        traits: u32,
    }

    /// What early plugins with version 2 take in place of [`Register_Handler`]. `api_version` is 1
    /// for a handler that takes a call frame.
    versioned Register_Handler_V2 {
        target_name: *const u8,
        target_name_size: usize,
        api_version: i32,
        handler: Option<xla_ffi::Handler>,
        platform_name: *const u8,
        platform_name_size: usize,
        traits: u32,
    }
}
