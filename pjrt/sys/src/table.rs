//! The table of functions, which is all that a plugin exports.

use crate::*;

/// The major version of the header that this crate declares.
pub const API_MAJOR: i32 = 0;
/// The minor version of that header. It rises when this crate follows a newer header.
pub const API_MINOR: i32 = 81;

/// The type of `GetPjrtApi`, the symbol through which a plugin's library gives out its table.
pub type GetPjrtApi = unsafe extern "C" fn() -> *const Api;
/// A function of the table, which returns null or an error that the caller must destroy.
pub type Function<A> = unsafe extern "C" fn(args: *mut A) -> Handle<Error>;
/// A function of the table that cannot fail.
pub type VoidFunction<A> = unsafe extern "C" fn(args: *mut A);

/// Ties a struct of arguments to its function in the table.
pub trait Arguments: Versioned {
    /// The function's name in C, for messages.
    const NAME: &str;
    /// [`Function`] or [`VoidFunction`].
    type Function: Copy;

    /// Returns the function, unless the plugin left it null or its table ends before it.
    ///
    /// # Safety
    /// `api` must point to a table that has as many bytes as its `struct_size` says.
    unsafe fn function(api: *const Api) -> Option<Self::Function>;
}

impl Api {
    /// Returns a table with this crate's version and no functions, for a plugin to fill in.
    pub const fn for_plugin() -> Self {
        let version = init!(Api_Version { major_version: API_MAJOR, minor_version: API_MINOR });
        init!(Api { pjrt_api_version: version })
    }
}

/// Declares [`Api`] with these functions, and implements [`Arguments`] for each of them.
macro_rules! table {
    ($($name:ident: $kind:ident,)*) => {
        declare! {
            /// A plugin's table. Each function has the name of its struct of arguments.
            ///
            /// An older plugin's table is shorter than this struct, so a host must not make a
            /// reference to it. [`Arguments::function`] looks a function up through a pointer.
            extensible Api {
                pjrt_api_version: Api_Version,
                $($name: Option<$kind<$name>>,)*
            }
        }

        $(impl Arguments for $name {
            const NAME: &str = concat!("PJRT_", stringify!($name));
            type Function = $kind<$name>;

            #[inline]
            unsafe fn function(api: *const Api) -> Option<Self::Function> {
                // SAFETY: the caller promises that the table is as long as it says, and `field!`
                // gives a pointer only to an entry within that length.
                unsafe { field!(api.cast_mut(), Api, $name)?.read() }
            }
        })*
    };
}

// The order is part of the ABI. PJRT adds each new function at the end, whatever its subject.
table! {
    Error_Destroy: VoidFunction,
    Error_Message: VoidFunction,
    Error_GetCode: Function,
    Plugin_Initialize: Function,
    Plugin_Attributes: Function,
    Event_Destroy: Function,
    Event_IsReady: Function,
    Event_Error: Function,
    Event_Await: Function,
    Event_OnReady: Function,
    Client_Create: Function,
    Client_Destroy: Function,
    Client_PlatformName: Function,
    Client_ProcessIndex: Function,
    Client_PlatformVersion: Function,
    Client_Devices: Function,
    Client_AddressableDevices: Function,
    Client_LookupDevice: Function,
    Client_LookupAddressableDevice: Function,
    Client_AddressableMemories: Function,
    Client_Compile: Function,
    Client_DefaultDeviceAssignment: Function,
    Client_BufferFromHostBuffer: Function,
    DeviceDescription_Id: Function,
    DeviceDescription_ProcessIndex: Function,
    DeviceDescription_Attributes: Function,
    DeviceDescription_Kind: Function,
    DeviceDescription_DebugString: Function,
    DeviceDescription_ToString: Function,
    Device_GetDescription: Function,
    Device_IsAddressable: Function,
    Device_LocalHardwareId: Function,
    Device_AddressableMemories: Function,
    Device_DefaultMemory: Function,
    Device_MemoryStats: Function,
    Memory_Id: Function,
    Memory_Kind: Function,
    Memory_DebugString: Function,
    Memory_ToString: Function,
    Memory_AddressableByDevices: Function,
    Executable_Destroy: Function,
    Executable_Name: Function,
    Executable_NumReplicas: Function,
    Executable_NumPartitions: Function,
    Executable_NumOutputs: Function,
    Executable_SizeOfGeneratedCodeInBytes: Function,
    Executable_GetCostAnalysis: Function,
    Executable_OutputMemoryKinds: Function,
    Executable_OptimizedProgram: Function,
    Executable_Serialize: Function,
    LoadedExecutable_Destroy: Function,
    LoadedExecutable_GetExecutable: Function,
    LoadedExecutable_AddressableDevices: Function,
    LoadedExecutable_Delete: Function,
    LoadedExecutable_IsDeleted: Function,
    LoadedExecutable_Execute: Function,
    Executable_DeserializeAndLoad: Function,
    LoadedExecutable_Fingerprint: Function,
    Buffer_Destroy: Function,
    Buffer_ElementType: Function,
    Buffer_Dimensions: Function,
    Buffer_UnpaddedDimensions: Function,
    Buffer_DynamicDimensionIndices: Function,
    Buffer_GetMemoryLayout: Function,
    Buffer_OnDeviceSizeInBytes: Function,
    Buffer_Device: Function,
    Buffer_Memory: Function,
    Buffer_Delete: Function,
    Buffer_IsDeleted: Function,
    Buffer_CopyToDevice: Function,
    Buffer_ToHostBuffer: Function,
    Buffer_IsOnCpu: Function,
    Buffer_ReadyEvent: Function,
    Buffer_UnsafePointer: Function,
    Buffer_IncreaseExternalReferenceCount: Function,
    Buffer_DecreaseExternalReferenceCount: Function,
    Buffer_OpaqueDeviceMemoryDataPointer: Function,
    CopyToDeviceStream_Destroy: Function,
    CopyToDeviceStream_AddChunk: Function,
    CopyToDeviceStream_TotalBytes: Function,
    CopyToDeviceStream_GranuleSize: Function,
    CopyToDeviceStream_CurrentBytes: Function,
    TopologyDescription_Create: Function,
    TopologyDescription_Destroy: Function,
    TopologyDescription_PlatformName: Function,
    TopologyDescription_PlatformVersion: Function,
    TopologyDescription_GetDeviceDescriptions: Function,
    TopologyDescription_Serialize: Function,
    TopologyDescription_Attributes: Function,
    Compile: Function,
    Executable_OutputElementTypes: Function,
    Executable_OutputDimensions: Function,
    Buffer_CopyToMemory: Function,
    Client_CreateViewOfDeviceBuffer: Function,
    Executable_Fingerprint: Function,
    Client_TopologyDescription: Function,
    Executable_GetCompiledMemoryStats: Function,
    Memory_Kind_Id: Function,
    ExecuteContext_Create: Function,
    ExecuteContext_Destroy: Function,
    Buffer_CopyRawToHost: Function,
    AsyncHostToDeviceTransferManager_Destroy: Function,
    AsyncHostToDeviceTransferManager_TransferData: Function,
    Client_CreateBuffersForAsyncHostToDevice: Function,
    AsyncHostToDeviceTransferManager_RetrieveBuffer: Function,
    AsyncHostToDeviceTransferManager_Device: Function,
    AsyncHostToDeviceTransferManager_BufferCount: Function,
    AsyncHostToDeviceTransferManager_BufferSize: Function,
    AsyncHostToDeviceTransferManager_SetBufferError: Function,
    AsyncHostToDeviceTransferManager_AddMetadata: Function,
    Client_DmaMap: Function,
    Client_DmaUnmap: Function,
    Client_CreateUninitializedBuffer: Function,
    Client_UpdateGlobalProcessInfo: Function,
    TopologyDescription_Deserialize: Function,
    Client_CreateAliasBuffer: Function,
    Client_FulfillAliasBuffer: Function,
    LoadedExecutable_GetDeviceAssignment: Function,
}
