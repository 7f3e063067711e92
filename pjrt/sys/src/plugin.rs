//! Starting a plugin, and the named values that carry options and attributes.

use crate::*;

declare! {
    /// Says which member of a [`NamedValue_Union`] is in use.
    enumeration NamedValue_Type {
        kString = 0,
        kInt64 = 1,
        kInt64List = 2,
        kFloat = 3,
        kBool = 4,
    }

    /// The value of a [`NamedValue`]. In C this union has no name.
    union NamedValue_Union {
        string_value: *const u8,
        int64_value: i64,
        int64_array_value: *const i64,
        float_value: f32,
        bool_value: bool,
    }

    /// An option or an attribute. `value_size` is the length of a string or a list, and is 1 for
    /// any other value.
    extensible NamedValue {
        name: *const u8,
        name_size: usize,
        r#type: NamedValue_Type,
        value: NamedValue_Union,
        value_size: usize,
    }

    /// Prepares the plugin. A host calls this once, before any other function.
    arguments Plugin_Initialize {}

    /// Lists what the plugin says about itself, such as `stablehlo_current_version`. The list is
    /// never freed.
    arguments Plugin_Attributes {
        /// Output.
        attributes: *const NamedValue,
        /// Output.
        num_attributes: usize,
    }
}
