//! The IR: a module holds functions, a function holds a region, and a region holds operations.
//!
//! What the comments here say of shapes and types holds for a module that `read` returned.

mod attribute;
mod dimensions;
mod elementwise;
mod location;
mod op;
mod parts;
mod types;

use std::fmt;
use std::sync::Arc;

pub use attribute::{Attribute, Attributes, Literal};
pub use dimensions::{
    ConvolutionDimensions, DotDimensions, GatherDimensions, Padding, ScatterDimensions, WindowAxis,
};
pub use elementwise::{Accuracy, BinaryOp, Direction, UnaryOp};
pub use location::{Location, SourceLine};
pub use op::{
    Alias, Channel, CustomCall, Distribution, DotAlgorithm, FftKind, Groups, Op, Precision,
    RngAlgorithm, Transpose,
};
pub use types::{Element, ElementKind, TensorType, Type};

/// A version of StableHLO: its major, minor and patch numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(pub u32, pub u32, pub u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// A StableHLO program.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Module {
    /// Its name, such as `jit_train_step`.
    pub name: Option<Arc<str>>,
    /// The version that it was written for, if its header names one.
    pub version: Option<Version>,
    /// Its own attributes, such as `mhlo.num_partitions`.
    pub attributes: Attributes,
    /// Its functions. None of them calls itself, directly or through others.
    pub functions: Vec<Function>,
}

impl Module {
    /// The function where execution starts: the one called `main`, or else the only one.
    pub fn main(&self) -> Option<&Function> {
        match &self.functions[..] {
            [only] => Some(only),
            all => all.iter().find(|function| &*function.name == "main"),
        }
    }

    /// The function that a call names. Panics if `id` is not of this module.
    pub fn function(&self, id: FunctionId) -> &Function {
        &self.functions[id.0]
    }

    /// How many replicas the module says that it is for, if it says.
    pub fn replicas(&self) -> Option<usize> {
        self.attributes.index("mhlo.num_replicas")
    }

    /// How many partitions the module says that it is for, if it says.
    pub fn partitions(&self) -> Option<usize> {
        self.attributes.index("mhlo.num_partitions")
    }
}

/// An index into [`Module::functions`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FunctionId(pub usize);

/// A parameter of a region or a result of an operation, as an index into [`Function::types`].
///
/// All the regions of a function share one numbering, and each value is defined once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub usize);

/// A function of a module.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Function {
    /// Its name, which no other function of the module has.
    pub name: Arc<str>,
    /// What it takes: one for each parameter of the body, with the same type.
    pub parameters: Vec<Port>,
    /// What it returns: one for each value that the body returns, with the same type.
    pub results: Vec<Port>,
    /// What it does.
    pub body: Region,
    /// The type of each value, in the body and in all the regions within it.
    pub types: Vec<Type>,
    /// Where it came from.
    pub location: Location,
}

impl Function {
    /// The type of a value. Panics if the value is not of this function.
    pub fn type_of(&self, value: Value) -> &Type {
        &self.types[value.0]
    }

    /// The type of a value that is a tensor. Panics if it is a token or a tuple, which only the
    /// operations that say so in [`Op`] can take or return.
    pub fn tensor(&self, value: Value) -> &TensorType {
        self.type_of(value).as_tensor().expect("the value is not a tensor")
    }
}

/// A parameter or a result in a function's signature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Port {
    /// Its type.
    pub ty: Type,
    /// Its attributes. The methods read those that bear on memory.
    pub attributes: Attributes,
}

impl Port {
    /// The index of the result that should reuse this parameter's memory. The index is in range,
    /// but that result's size is not checked.
    pub fn aliased_result(&self) -> Option<usize> {
        self.attributes.index("tf.aliasing_output")
    }

    /// Whether the caller gives this parameter up, either for a named result or for any use.
    pub fn is_donated(&self) -> bool {
        self.aliased_result().is_some()
            || self.attributes.get("jax.buffer_donor") == Some(&Attribute::Bool(true))
    }

    /// The kind of memory that holds it, such as `pinned_host`, if the module says.
    pub fn memory_kind(&self) -> Option<&str> {
        self.attributes.text("mhlo.memory_kind")
    }
}

/// A sequence of operations. It may use any value that is defined before it in an enclosing region.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Region {
    /// The values that it is given.
    pub parameters: Vec<Value>,
    /// Its operations. Each one uses only values that are defined before it.
    pub operations: Vec<Operation>,
    /// The values that it returns.
    pub returned: Vec<Value>,
}

/// One step of a region.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Operation {
    /// What it computes, and from which values.
    pub op: Op,
    /// The values that it defines. There is exactly one, unless [`Op`] says otherwise.
    pub results: Vec<Value>,
    /// The attributes that are no part of the op's definition, such as `mhlo.frontend_attributes`.
    pub attributes: Attributes,
    /// Where it came from.
    pub location: Location,
}
