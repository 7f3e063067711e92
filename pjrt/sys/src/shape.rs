//! The element types, dimensions and memory layouts of arrays.

use crate::*;

declare! {
    /// The type of an array's elements. `PRED` is a boolean, and `S`, `U`, `F` and `C` stand for
    /// signed, unsigned, floating-point and complex. From `BF16` on, the numbers differ from those
    /// of [`xla_ffi::DataType`].
    enumeration Buffer_Type {
        INVALID = 0,
        PRED = 1,
        S8 = 2,
        S16 = 3,
        S32 = 4,
        S64 = 5,
        U8 = 6,
        U16 = 7,
        U32 = 8,
        U64 = 9,
        F16 = 10,
        F32 = 11,
        F64 = 12,
        BF16 = 13,
        C64 = 14,
        C128 = 15,
        F8E5M2 = 16,
        F8E4M3FN = 17,
        F8E4M3B11FNUZ = 18,
        F8E5M2FNUZ = 19,
        F8E4M3FNUZ = 20,
        S4 = 21,
        U4 = 22,
        TOKEN = 23,
        S2 = 24,
        U2 = 25,
        F8E4M3 = 26,
        F8E3M4 = 27,
        F8E8M0FNU = 28,
        F4E2M1FN = 29,
    }

    /// The dimensions and the element type of an array.
    extensible ShapeSpec {
        dims: *const i64,
        num_dims: usize,
        element_type: Buffer_Type,
    }

    /// Says which member of a [`Buffer_MemoryLayout_Union`] is in use.
    enumeration Buffer_MemoryLayout_Type {
        Tiled = 0,
        Strides = 1,
    }

    /// A layout given as an order of axes, with optional tiles. `minor_to_major` names every axis,
    /// starting with the one that varies fastest. `tile_dims` holds the dimensions of one tile
    /// after another, and `tile_dim_sizes` says how many each tile has.
    extensible Buffer_MemoryLayout_Tiled {
        minor_to_major: *const i64,
        minor_to_major_size: usize,
        tile_dims: *const i64,
        tile_dim_sizes: *const usize,
        num_tiles: usize,
    }

    /// A layout given as the distance in bytes between neighbours along each axis. A distance may
    /// be negative.
    extensible Buffer_MemoryLayout_Strides {
        byte_strides: *const i64,
        num_byte_strides: usize,
    }

    /// The two forms of a [`Buffer_MemoryLayout`]. In C this union has no name.
    union Buffer_MemoryLayout_Union {
        tiled: Buffer_MemoryLayout_Tiled,
        strides: Buffer_MemoryLayout_Strides,
    }

    /// How an array's elements are arranged in memory.
    extensible Buffer_MemoryLayout {
        value: Buffer_MemoryLayout_Union,
        r#type: Buffer_MemoryLayout_Type,
    }
}
