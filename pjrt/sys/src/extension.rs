//! The API's version, and the list of extensions that a table or a struct may carry.

declare! {
    /// Says which extension a node of the list is, and so which struct starts with that node.
    enumeration Extension_Type {
        Gpu_Custom_Call = 0,
        Profiler = 1,
        Custom_Partitioner = 2,
        Stream = 3,
        Layouts = 4,
        FFI = 5,
        MemoryDescriptions = 6,
        Triton = 7,
        RawBuffer = 8,
        PhaseCompile = 9,
        Example = 10,
        Unknown = 11,
        CrossHostTransfers = 12,
        ExecutableMetadata = 13,
        Callback = 14,
        HostAllocator = 15,
    }

    /// The first field of every extension. The nodes form a linked list, which starts at an
    /// `extension_start` field and ends at a null `next`.
    versioned Extension_Base {
        r#type: Extension_Type,
        next: *mut Extension_Base,
    }

    /// An object of the phase compile extension. No function of the table uses it.
    opaque PhaseCompiler {}

    /// The version of the header that a plugin was built with. A new minor version only appends
    /// functions and fields, while a new major version may change anything.
    extensible Api_Version {
        /// Output.
        major_version: i32,
        /// Output.
        minor_version: i32,
    }
}
