//! What can be asked of a compiled program, whether or not it is loaded on devices.

use crate::*;

declare! {
    /// A compiled program, apart from any device. It owns the texts and lists that its functions
    /// return.
    opaque Executable {}

    /// Frees an executable. A null handle is allowed.
    arguments Executable_Destroy {
        executable: Handle<Executable>,
    }

    /// Gives the executable's name.
    arguments Executable_Name {
        executable: Handle<Executable>,
        /// Output.
        executable_name: *const u8,
        /// Output.
        executable_name_size: usize,
    }

    /// Gives the number of copies of the program that run side by side.
    arguments Executable_NumReplicas {
        executable: Handle<Executable>,
        /// Output.
        num_replicas: usize,
    }

    /// Gives the number of devices that share each replica.
    arguments Executable_NumPartitions {
        executable: Handle<Executable>,
        /// Output.
        num_partitions: usize,
    }

    /// Gives the number of outputs on each device.
    arguments Executable_NumOutputs {
        executable: Handle<Executable>,
        /// Output.
        num_outputs: usize,
    }

    /// Lists the element type of each output.
    arguments Executable_OutputElementTypes {
        executable: Handle<Executable>,
        /// Output.
        output_types: *mut Buffer_Type,
        /// Output.
        num_output_types: usize,
    }

    /// Lists the dimensions of one output after another in `dims`, and the rank of each output in
    /// `dim_sizes`.
    arguments Executable_OutputDimensions {
        executable: Handle<Executable>,
        /// Output.
        num_outputs: usize,
        /// Output.
        dims: *const i64,
        /// Output.
        dim_sizes: *const usize,
    }

    /// Lists the [`Memory_Kind`] of each output, as texts and their lengths.
    arguments Executable_OutputMemoryKinds {
        executable: Handle<Executable>,
        /// Output.
        num_outputs: usize,
        /// Output.
        memory_kinds: *const *const u8,
        /// Output.
        memory_kind_sizes: *const usize,
    }

    /// Gives the size of the compiled code.
    arguments Executable_SizeOfGeneratedCodeInBytes {
        executable: Handle<Executable>,
        /// Output.
        size_in_bytes: i64,
    }

    /// Gives bytes that are equal for executables compiled from equal inputs. A plugin need not
    /// implement this.
    arguments Executable_Fingerprint {
        executable: Handle<Executable>,
        /// Output.
        executable_fingerprint: *const u8,
        /// Output.
        executable_fingerprint_size: usize,
    }

    /// Lists the compiler's estimates of an execution's cost, which the plugin defines.
    arguments Executable_GetCostAnalysis {
        executable: Handle<Executable>,
        /// Output.
        num_properties: usize,
        /// Output.
        properties: *const NamedValue,
    }

    /// Gives the memory that an execution needs, in the device's default memory and on the host.
    /// The alias sizes count the bytes of arguments that outputs reuse.
    arguments Executable_GetCompiledMemoryStats {
        executable: Handle<Executable>,
        /// Output.
        generated_code_size_in_bytes: i64,
        /// Output.
        argument_size_in_bytes: i64,
        /// Output.
        output_size_in_bytes: i64,
        /// Output.
        alias_size_in_bytes: i64,
        /// Output.
        temp_size_in_bytes: i64,
        /// Output.
        host_generated_code_size_in_bytes: i64,
        /// Output.
        host_argument_size_in_bytes: i64,
        /// Output.
        host_output_size_in_bytes: i64,
        /// Output.
        host_alias_size_in_bytes: i64,
        /// Output.
        host_temp_size_in_bytes: i64,
        /// Output.
        peak_memory_in_bytes: i64,
    }

    /// Gives the program as it is after optimization. Call this twice: with a null `code`, the
    /// plugin sets `code_size`, and with that much room at `code`, it writes the program there. The
    /// plugin also sets `format`, to a text that it owns.
    arguments Executable_OptimizedProgram {
        executable: Handle<Executable>,
        /// Output.
        program: *mut Program,
    }
}
