//! The part of XLA's foreign function interface (FFI) that a simple handler needs.
//!
//! A handler is a native function that a compiled program calls through a *custom call*. The host
//! registers it through [`ffi_extension`](crate::ffi_extension), and XLA then passes it a
//! [`CallFrame`] for each call. Names are those of `xla/ffi/api/c_api.h` without `XLA_FFI_`. The
//! errors, versions and extensions here are XLA's own types, which must not be mixed with PJRT's.

use std::ffi::c_void;

use crate::Handle;

/// A function of XLA's table, which returns null or an error.
pub type Function<A> = unsafe extern "C" fn(args: *mut A) -> Handle<Error>;

/// A place in XLA's table whose function is not declared here.
type Undeclared = *const c_void;

declare! {
    /// A failure. XLA destroys one that a handler returns.
    opaque Error {}

    /// The category of an error, numbered as in PJRT.
    enumeration Error_Code {
        OK = 0,
        CANCELLED = 1,
        UNKNOWN = 2,
        INVALID_ARGUMENT = 3,
        DEADLINE_EXCEEDED = 4,
        NOT_FOUND = 5,
        ALREADY_EXISTS = 6,
        PERMISSION_DENIED = 7,
        RESOURCE_EXHAUSTED = 8,
        FAILED_PRECONDITION = 9,
        ABORTED = 10,
        OUT_OF_RANGE = 11,
        UNIMPLEMENTED = 12,
        INTERNAL = 13,
        UNAVAILABLE = 14,
        DATA_LOSS = 15,
        UNAUTHENTICATED = 16,
    }

    /// Says which extension a node of the list is.
    enumeration Extension_Type {
        Metadata = 1,
    }

    /// The first field of every extension, which links them into a list.
    versioned Extension_Base {
        r#type: Extension_Type,
        next: *mut Extension_Base,
    }

    /// A version of this interface.
    extensible Api_Version {
        /// Output.
        major_version: i32,
        /// Output.
        minor_version: i32,
    }

    /// The type of an array's elements, numbered as XLA's `PrimitiveType` is.
    enumeration DataType {
        INVALID = 0,
        PRED = 1,
        S1 = 30,
        S2 = 26,
        S4 = 21,
        S8 = 2,
        S16 = 3,
        S32 = 4,
        S64 = 5,
        U1 = 31,
        U2 = 27,
        U4 = 22,
        U8 = 6,
        U16 = 7,
        U32 = 8,
        U64 = 9,
        F16 = 10,
        F32 = 11,
        F64 = 12,
        BF16 = 16,
        C64 = 15,
        C128 = 18,
        TOKEN = 17,
        F8E5M2 = 19,
        F8E3M4 = 29,
        F8E4M3 = 28,
        F8E4M3FN = 20,
        F8E4M3B11FNUZ = 23,
        F8E5M2FNUZ = 24,
        F8E4M3FNUZ = 25,
        F4E2M1FN = 32,
        F8E8M0FNU = 33,
    }

    /// An operand or a result of a call. `dims` has `rank` entries. The layout is not given.
    extensible Buffer {
        dtype: DataType,
        data: *mut u8,
        rank: i64,
        dims: *mut i64,
    }

    /// A text that need not end in a zero byte.
    plain ByteSpan {
        ptr: *const u8,
        len: usize,
    }

    /// An attribute that is a single number, to which `value` points.
    plain Scalar {
        dtype: DataType,
        value: *mut u8,
    }

    /// The number under which a type of user data is registered.
    plain TypeId {
        type_id: i64,
    }

    /// Says what an entry of [`Args`] points to.
    enumeration ArgType {
        BUFFER = 1,
    }

    /// Says what an entry of [`Rets`] points to.
    enumeration RetType {
        BUFFER = 1,
    }

    /// Says what an entry of [`Attrs`] points to.
    enumeration AttrType {
        ARRAY = 1,
        DICTIONARY = 2,
        SCALAR = 3,
        STRING = 4,
    }

    /// The operands of a call. Both lists have `size` entries.
    extensible Args {
        size: i64,
        types: *mut ArgType,
        args: *mut Handle,
    }

    /// The results of a call, which the handler fills in. Both lists have `size` entries.
    extensible Rets {
        size: i64,
        types: *mut RetType,
        rets: *mut Handle,
    }

    /// The attributes of a call, sorted by name. All three lists have `size` entries.
    extensible Attrs {
        size: i64,
        types: *mut AttrType,
        names: *mut *mut ByteSpan,
        attrs: *mut Handle,
    }

    /// Why a handler is being called. The buffers hold data only at the stage `EXECUTE`.
    enumeration ExecutionStage {
        INSTANTIATE = 0,
        PREPARE = 1,
        INITIALIZE = 2,
        EXECUTE = 3,
    }

    /// The execution that a call belongs to.
    opaque ExecutionContext {}

    /// The result of a handler that goes on working after it returns.
    opaque Future {}

    /// Functions that only XLA's own handlers may use.
    opaque InternalApi {}

    /// All that a handler is told about one call.
    extensible CallFrame {
        api: *const Api,
        ctx: Handle<ExecutionContext>,
        stage: ExecutionStage,
        args: Args,
        rets: Rets,
        attrs: Attrs,
        /// Output.
        future: Handle<Future>,
    }

    /// Serves a custom call, and returns null or an error from [`Error_Create`]. If the frame has a
    /// [`Metadata_Extension`], the handler must only fill that in.
    callback Handler {
        fn(call_frame: *mut CallFrame) -> Handle<Error>
    }

    /// What a handler tells XLA about itself: the version that it was written for, its traits as a
    /// set of bits, and the type of its state if it keeps any.
    versioned Metadata {
        api_version: Api_Version,
        traits: u32,
        state_type_id: TypeId,
    }

    /// Marks a call as XLA's request for the handler's [`Metadata`].
    plain Metadata_Extension {
        extension_base: Extension_Base,
        metadata: *mut Metadata,
    }

    /// Returns a new error. `message` is a C string.
    arguments Error_Create {
        message: *const u8,
        errc: Error_Code,
    }

    /// Finds the user data of this type that the host added to the execution's context.
    arguments ExecutionContext_Get {
        ctx: Handle<ExecutionContext>,
        type_id: *mut TypeId,
        /// Output.
        data: Handle,
    }

    /// Gives the local number of the device that makes the call.
    arguments DeviceOrdinal_Get {
        ctx: Handle<ExecutionContext>,
        /// Output.
        device_ordinal: i32,
    }

    /// The table of functions that XLA offers to a handler. An older XLA has a shorter one, so
    /// reach the late entries through [`field!`](crate::field).
    extensible Api {
        api_version: Api_Version,
        internal_api: Handle<InternalApi>,
        Error_Create: Option<Function<Error_Create>>,
        #[doc(hidden)] Error_GetMessage: Undeclared,
        #[doc(hidden)] Error_Destroy: Undeclared,
        #[doc(hidden)] Handler_Register: Undeclared,
        #[doc(hidden)] Stream_Get: Undeclared,
        #[doc(hidden)] Type_Register: Undeclared,
        ExecutionContext_Get: Option<Function<ExecutionContext_Get>>,
        #[doc(hidden)] State_Set: Undeclared,
        #[doc(hidden)] State_Get: Undeclared,
        #[doc(hidden)] DeviceMemory_Allocate: Undeclared,
        #[doc(hidden)] DeviceMemory_Free: Undeclared,
        #[doc(hidden)] ThreadPool_Schedule: Undeclared,
        #[doc(hidden)] ThreadPool_NumThreads: Undeclared,
        #[doc(hidden)] Future_Create: Undeclared,
        #[doc(hidden)] Future_SetAvailable: Undeclared,
        #[doc(hidden)] Future_SetError: Undeclared,
        #[doc(hidden)] RunId_Get: Undeclared,
        DeviceOrdinal_Get: Option<Function<DeviceOrdinal_Get>>,
    }
}
