//! Topologies. A topology describes a set of devices well enough to [`Compile`] for them on a
//! machine that has none.

use crate::*;

declare! {
    /// A description of a set of devices. It owns the texts and lists that its functions return.
    opaque TopologyDescription {}

    /// Makes a topology from a name and options that the plugin defines.
    arguments TopologyDescription_Create {
        topology_name: *const u8,
        topology_name_size: usize,
        create_options: *const NamedValue,
        num_options: usize,
        /// Output.
        topology: Handle<TopologyDescription>,
    }

    /// Frees a topology. A null handle is allowed.
    arguments TopologyDescription_Destroy {
        topology: Handle<TopologyDescription>,
    }

    /// Gives the name of the topology's platform, such as `cuda`.
    arguments TopologyDescription_PlatformName {
        topology: Handle<TopologyDescription>,
        /// Output.
        platform_name: *const u8,
        /// Output.
        platform_name_size: usize,
    }

    /// Gives the platform's version, as free text.
    arguments TopologyDescription_PlatformVersion {
        topology: Handle<TopologyDescription>,
        /// Output.
        platform_version: *const u8,
        /// Output.
        platform_version_size: usize,
    }

    /// Lists the topology's devices. Their order is arbitrary, but does not change within a
    /// process.
    arguments TopologyDescription_GetDeviceDescriptions {
        topology: Handle<TopologyDescription>,
        /// Output.
        descriptions: *const Handle<DeviceDescription>,
        /// Output.
        num_descriptions: usize,
    }

    /// Lists the topology's properties, which the plugin defines.
    arguments TopologyDescription_Attributes {
        topology: Handle<TopologyDescription>,
        /// Output.
        attributes: *const NamedValue,
        /// Output.
        num_attributes: usize,
    }

    /// The owner of the bytes that [`TopologyDescription_Serialize`] returns.
    opaque SerializedTopology {}

    /// Turns a topology into bytes. They are valid until the host passes `serialized_topology` to
    /// the deleter, which it must do once.
    arguments TopologyDescription_Serialize {
        topology: Handle<TopologyDescription>,
        /// Output.
        serialized_bytes: *const u8,
        /// Output.
        serialized_bytes_size: usize,
        /// Output.
        serialized_topology: Handle<SerializedTopology>,
        /// Output.
        serialized_topology_deleter: Option<Deleter<SerializedTopology>>,
    }

    /// Makes a topology from the bytes of [`TopologyDescription_Serialize`].
    arguments TopologyDescription_Deserialize {
        serialized_topology: *const u8,
        serialized_topology_size: usize,
        /// Output.
        topology: Handle<TopologyDescription>,
    }
}
