//! The table of functions, the plugin's attributes, and the functions that it does not offer.

use std::sync::LazyLock;

use ebbtide_pjrt_sys::{self as sys, Api, Arguments, NamedValue, NamedValue_Type, init};
use ebbtide_runtime_core::error;

use crate::{buffer, callbacks, client, device, error, event, executable, execute, transfer};

/// The version of StableHLO that hosts should write. JAX 0.12 cannot write `fma` in an older one.
static CURRENT_STABLEHLO: [i64; 3] = [1, 24, 0];
/// The oldest version of StableHLO that the compiler reads.
static MINIMUM_STABLEHLO: [i64; 3] = [0, 9, 0];

#[repr(C)]
struct Table {
    api: Api,
    /// jaxlib looks at some entries of newer tables without checking the table's size. It finds
    /// these zeros, which say that there is no such function.
    later_functions: [usize; 256],
    attributes: [NamedValue; 2],
}

// SAFETY: a table never changes, and its pointers lead only to functions and to constants.
unsafe impl Send for Table {}
// SAFETY: as for `Send`.
unsafe impl Sync for Table {}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let mut api = Api::for_plugin();
    register(&mut api);
    error::register(&mut api);
    event::register(&mut api);
    client::register(&mut api);
    device::register(&mut api);
    buffer::register(&mut api);
    transfer::register(&mut api);
    executable::register(&mut api);
    execute::register(&mut api);
    callbacks::register(&mut api);
    let attributes = [
        version("stablehlo_current_version", &CURRENT_STABLEHLO),
        version("stablehlo_minimum_version", &MINIMUM_STABLEHLO),
    ];
    Table { api, later_functions: [0; _], attributes }
});

pub(crate) fn get() -> *const Api {
    std::ptr::from_ref::<Table>(&TABLE).cast()
}

fn version(name: &'static str, parts: &'static [i64; 3]) -> NamedValue {
    init!(NamedValue {
        name: name.as_ptr(),
        name_size: name.len(),
        r#type: NamedValue_Type::kInt64List,
        value: sys::NamedValue_Union { int64_array_value: parts.as_ptr() },
        value_size: parts.len(),
    })
}

/// Puts functions in the table that fail as unimplemented. Hosts call entries without checking them
/// for null.
macro_rules! unimplemented_functions {
    ($api:ident: $($name:ident)*) => {
        functions! { $api: $($name => |_| {
            Err(error!(Unsupported, "Ebbtide's plugin does not implement {}", sys::$name::NAME))
        },)* }
    };
}

fn register(api: &mut Api) {
    functions! { api:
        Plugin_Initialize => |_| Ok(()),
        Plugin_Attributes => |args| {
            output!(args.attributes = TABLE.attributes.as_ptr());
            output!(args.num_attributes = TABLE.attributes.len());
            Ok(())
        },
    }
    unimplemented_functions! { api:
        AsyncHostToDeviceTransferManager_AddMetadata
        AsyncHostToDeviceTransferManager_BufferCount
        AsyncHostToDeviceTransferManager_BufferSize
        AsyncHostToDeviceTransferManager_Destroy
        AsyncHostToDeviceTransferManager_Device
        AsyncHostToDeviceTransferManager_RetrieveBuffer
        AsyncHostToDeviceTransferManager_SetBufferError
        AsyncHostToDeviceTransferManager_TransferData
        Buffer_GetMemoryLayout
        Client_CreateAliasBuffer
        Client_CreateBuffersForAsyncHostToDevice
        Client_CreateViewOfDeviceBuffer
        Client_DmaMap
        Client_DmaUnmap
        Client_FulfillAliasBuffer
        Client_TopologyDescription
        Client_UpdateGlobalProcessInfo
        Compile
        Executable_GetCostAnalysis
        Executable_OptimizedProgram
        ExecuteContext_Create
        ExecuteContext_Destroy
        TopologyDescription_Attributes
        TopologyDescription_Create
        TopologyDescription_Deserialize
        TopologyDescription_Destroy
        TopologyDescription_GetDeviceDescriptions
        TopologyDescription_PlatformName
        TopologyDescription_PlatformVersion
        TopologyDescription_Serialize
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    #[test]
    fn no_entry_of_the_table_is_null() {
        let first = offset_of!(Api, Error_Destroy);
        for offset in (first..size_of::<Api>()).step_by(size_of::<usize>()) {
            // SAFETY: from its first function on, the table holds only optional functions.
            let entry = unsafe { get().byte_add(offset).cast::<Option<fn()>>().read() };
            assert!(entry.is_some(), "entry {} is null", (offset - first) / size_of::<usize>());
        }
    }
}
