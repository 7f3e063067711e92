//! Compiling programs, and storing and loading the results. Compile options are always a serialized
//! `CompileOptionsProto`. The host must destroy each executable that these functions return.

use crate::*;

declare! {
    /// A program's code, and the name of its format: `mlir` for MLIR text or bytecode, `hlo` for a
    /// serialized `HloModuleProto`, or `hlo_with_config` for an `HloModuleProtoWithConfig`.
    extensible Program {
        /// Input and output.
        code: *mut u8,
        code_size: usize,
        format: *const u8,
        format_size: usize,
    }

    /// Compiles a program, and loads it on the client's devices. The program is needed only during
    /// the call.
    arguments Client_Compile {
        client: Handle<Client>,
        program: *const Program,
        compile_options: *const u8,
        compile_options_size: usize,
        /// Output.
        executable: Handle<LoadedExecutable>,
    }

    /// Compiles a program for a topology, and does not load it. `client` is optional, and lets the
    /// compiler use measurements.
    arguments Compile {
        topology: Handle<TopologyDescription>,
        program: *const Program,
        compile_options: *const u8,
        compile_options_size: usize,
        client: Handle<Client>,
        /// Output.
        executable: Handle<Executable>,
    }

    /// The owner of the bytes that [`Executable_Serialize`] returns.
    opaque SerializedExecutable {}

    /// Turns an executable into bytes, in a format of the plugin's own. They are valid until the
    /// host passes `serialized_executable` to the deleter, which it must do once.
    arguments Executable_Serialize {
        executable: Handle<Executable>,
        /// Output.
        serialized_bytes: *const u8,
        /// Output.
        serialized_bytes_size: usize,
        /// Output.
        serialized_executable: Handle<SerializedExecutable>,
        /// Output.
        serialized_executable_deleter: Option<Deleter<SerializedExecutable>>,
    }

    /// Loads bytes that [`Executable_Serialize`] made on the same platform and version of the
    /// plugin. If the overriding options are null, the stored ones apply.
    arguments Executable_DeserializeAndLoad {
        client: Handle<Client>,
        serialized_executable: *const u8,
        serialized_executable_size: usize,
        /// Output.
        loaded_executable: Handle<LoadedExecutable>,
        overridden_serialized_compile_options: *const u8,
        overridden_serialized_compile_options_size: usize,
    }
}
