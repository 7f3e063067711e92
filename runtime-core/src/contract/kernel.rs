//! The description of a kernel that both levels of trait share: its [`Source`] before it is loaded,
//! its [`Signature`] afterwards, and the [`Grid`] of one launch.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::contract::{DType, Scalar};

/// The most parameters that a kernel may have.
pub const MAX_PARAMS: usize = 256;

/// A kernel before it is loaded.
#[derive(Debug)]
#[non_exhaustive]
pub struct Source {
    /// The code.
    pub code: Code,
    /// The function to call, where the code has several.
    pub entry: Option<String>,
    /// More arguments for the compiler.
    pub flags: Vec<String>,
    /// Values for a shader's constants. A key is a constant's name, or its id in decimal.
    pub constants: BTreeMap<String, Scalar>,
    /// The kernel's parameters, for a form of code that may not describe them itself.
    pub params: Option<Vec<Param>>,
    /// A wrapper for each call of a kernel that runs on the host. Other backends ignore it.
    pub around: Option<Around>,
}

/// A function that wraps each call of a kernel on the host. It is given the call as a closure, on
/// whichever thread runs that part of the launch, and must make the call.
///
/// The backend keeps it until the kernel has been dropped and its launches have ended. So it can
/// own something that the kernel needs, such as the library that the code is in.
pub struct Around(pub Box<Wrapper>);

type Wrapper = dyn Fn(&mut dyn FnMut()) + Send + Sync;

impl fmt::Debug for Around {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Around")
    }
}

impl Source {
    /// A source for `code`, with no entry, flags, constants, parameters or wrapper.
    pub fn new(code: Code) -> Self {
        let constants = BTreeMap::new();
        Self { code, entry: None, flags: Vec::new(), constants, params: None, around: None }
    }

    /// A copy of the source, or `None` if it holds [`Code::Native`] or an [`Around`], which cannot
    /// be cloned.
    pub fn try_clone(&self) -> Option<Self> {
        let Self { code, entry, flags, constants, params, around: None } = self else {
            return None;
        };
        let code = match code {
            Code::C(text) => Code::C(text.clone()),
            Code::Wgsl(text) => Code::Wgsl(text.clone()),
            Code::Glsl(text) => Code::Glsl(text.clone()),
            Code::UncheckedGlsl(text) => Code::UncheckedGlsl(text.clone()),
            Code::SpirV(bytes) => Code::SpirV(bytes.clone()),
            Code::Cuda(text) => Code::Cuda(text.clone()),
            Code::Ptx(text) => Code::Ptx(text.clone()),
            Code::Cubin(bytes) => Code::Cubin(bytes.clone()),
            Code::Binary(bytes) => Code::Binary(bytes.clone()),
            Code::Native(..) => return None,
        };
        let entry = entry.clone();
        let flags = flags.clone();
        let constants = constants.clone();
        let params = params.clone();
        Some(Self { code, entry, flags, constants, params, around: None })
    }
}

/// The forms that a kernel comes in.
#[derive(Debug)]
#[non_exhaustive]
pub enum Code {
    /// C source.
    C(String),
    /// WGSL source.
    Wgsl(String),
    /// GLSL source of a compute shader.
    Glsl(String),
    /// A SPIR-V module.
    SpirV(Vec<u8>),
    /// CUDA C++ source.
    Cuda(String),
    /// PTX.
    Ptx(String),
    /// A CUDA binary for one architecture.
    Cubin(Vec<u8>),
    /// What the backend's own [`Compiler`](crate::compiler::Compiler) has made. It needs no entry,
    /// flags or parameters.
    Binary(Arc<[u8]>),
    /// A description for error messages, and an object that one backend knows how to downcast, such
    /// as the CPU backend's Rust closures.
    Native(&'static str, Box<dyn Any + Send + Sync>),
    /// GLSL source of a compute shader, for the machine's own compiler, which adds no checks.
    UncheckedGlsl(String),
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::C(_) => "C source",
            Self::Wgsl(_) => "WGSL",
            Self::Glsl(_) => "GLSL",
            Self::UncheckedGlsl(_) => "unchecked GLSL",
            Self::SpirV(_) => "SPIR-V",
            Self::Cuda(_) => "CUDA C++",
            Self::Ptx(_) => "PTX",
            Self::Cubin(_) => "a cubin",
            Self::Binary(_) => "a compiled kernel",
            Self::Native(description, _) => description,
        })
    }
}

/// What a command does with an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// The command only reads the array.
    Read,
    /// The command may read the array, and may write any part of it.
    ReadWrite,
    /// The command writes every element and reads none. So if an earlier write of the array failed,
    /// that failure does not spread to this command.
    Overwrite,
}

impl Access {
    /// Whether the array may change.
    #[inline]
    pub fn writes(self) -> bool {
        self != Self::Read
    }
}

/// One parameter of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Param {
    /// An array.
    #[non_exhaustive]
    Array {
        /// The array's dtype, or `None` if any will do. `U8` also accepts `Bool`.
        dtype: Option<DType>,
        /// What the kernel does with it.
        access: Access,
        /// Whether it is divided evenly among the launch's items.
        split: bool,
    },
    /// A scalar of exactly this dtype.
    Scalar(DType),
    /// A parameter of which only the size in bytes is known. It takes any scalar or struct of that
    /// size. If the size is [`ADDRESS_SIZE`](Self::ADDRESS_SIZE), it also takes any array, which
    /// counts as written. A backend gets a struct [in pieces](crate::contract::by_value).
    Opaque(usize),
}

impl Param {
    /// The bytes of a device address.
    pub const ADDRESS_SIZE: usize = 8;

    /// The size of the parameter in a call of native code, where an array is passed as its address.
    pub fn size(self) -> usize {
        match self {
            Self::Array { .. } => Self::ADDRESS_SIZE,
            Self::Scalar(dtype) => dtype.size(),
            Self::Opaque(size) => size,
        }
    }

    /// An array that the kernel gets whole.
    pub fn array(dtype: impl Into<Option<DType>>, access: Access) -> Self {
        Self::Array { dtype: dtype.into(), access, split: false }
    }

    /// A written array, of which each item of the launch gets an equal share.
    pub fn split(dtype: DType) -> Self {
        Self::Array { dtype: Some(dtype), access: Access::ReadWrite, split: true }
    }
}

/// The name and the parameters of a loaded kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signature {
    /// The kernel's name, for error messages.
    pub name: String,
    /// Its parameters, in order.
    pub params: Vec<Param>,
}

impl Signature {
    /// Describes a kernel.
    pub fn new(name: &str, params: Vec<Param>) -> Self {
        Self { name: name.to_owned(), params }
    }
}

/// How much work a launch is. A `usize` converts to a number of items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grid {
    /// This many items, grouped as the backend sees fit.
    Items(u64),
    /// This many workgroups along each axis, for a kernel that fixes their size, as on Vulkan.
    Groups([u32; 3]),
    /// A launch as CUDA describes it.
    Blocks {
        /// The blocks along each axis.
        grid: [u32; 3],
        /// The threads of a block along each axis.
        block: [u32; 3],
        /// The dynamic shared memory of a block.
        shared_bytes: u32,
    },
}

impl Grid {
    /// Whether there is nothing to do.
    #[inline]
    pub fn is_empty(self) -> bool {
        match self {
            Self::Items(items) => items == 0,
            Self::Groups(groups) | Self::Blocks { grid: groups, .. } => groups.contains(&0),
        }
    }
}

impl From<usize> for Grid {
    #[inline]
    fn from(items: usize) -> Self {
        Self::Items(items as u64)
    }
}
