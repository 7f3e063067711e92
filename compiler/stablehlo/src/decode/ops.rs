//! Makes an [`Op`] from an operation's operands, properties and regions.

use std::mem;

use super::Symbols;
use super::fields::{Field, Fields, code, to_size};
use crate::error::{ensure, error};
use crate::{
    BinaryOp, Distribution, FftKind, FunctionId, Op, Region, Result, RngAlgorithm, TensorType,
    Transpose, Type, UnaryOp, Value,
};

/// The parts of one operation.
///
/// An operation that turns out to be unsupported is kept with its regions. So each op takes its
/// regions last, when nothing else can fail.
pub(super) struct OpDecoder<'d, 'a> {
    pub(super) fields: Fields<'d, 'a>,
    pub(super) symbols: &'d Symbols,
    pub(super) types: &'d [Type],
    pub(super) operands: &'d [Value],
    pub(super) results: &'d [Value],
    pub(super) regions: &'d mut Vec<Region>,
    /// The functions that it has been found to call.
    pub(super) callees: &'d mut Vec<FunctionId>,
}

impl<'d> OpDecoder<'d, '_> {
    /// The operands, which must number `N`.
    pub(super) fn operands<const N: usize>(&self) -> Result<[Value; N]> {
        let count = self.operands.len();
        self.operands.try_into().map_err(|_| error!(Invalid, "it has {count} operands, not {N}"))
    }

    pub(super) fn operand(&self) -> Result<Value> {
        Ok(self.operands::<1>()?[0])
    }

    /// The first `N` operands, and the rest.
    fn leading<const N: usize>(&self) -> Result<([Value; N], Vec<Value>)> {
        let too_few = || error!(Invalid, "it has too few operands");
        let (first, rest) = self.operands.split_first_chunk().ok_or_else(too_few)?;
        Ok((*first, rest.to_vec()))
    }

    /// The two halves of the operands. The verifier checks that they are equally long.
    fn halves(&self) -> (Vec<Value>, Vec<Value>) {
        let (first, second) = self.operands.split_at(self.operands.len() / 2);
        (first.to_vec(), second.to_vec())
    }

    /// The type of an operand, by its position.
    pub(super) fn tensor(&self, position: usize) -> Result<&'d TensorType> {
        let ty = self.operands.get(position).and_then(|value| self.types[value.0].as_tensor());
        ty.ok_or_else(|| error!(Invalid, "it has no tensor as operand {position}"))
    }

    fn regions<const N: usize>(&mut self) -> Result<[Region; N]> {
        let count = self.regions.len();
        ensure!(count == N, Invalid, "it has {count} regions, not {N}");
        let mut regions = mem::take(self.regions).into_iter();
        Ok(std::array::from_fn(|_| regions.next().unwrap_or_default()))
    }

    pub(super) fn region(&mut self) -> Result<Region> {
        self.regions().map(|[region]| region)
    }

    /// The function that a field names.
    pub(super) fn callee(&mut self, field: Field) -> Result<FunctionId> {
        let name = self.fields.text(field)?;
        match self.symbols.get(&name) {
            Some(&Some(callee)) => {
                self.callees.push(callee);
                Ok(callee)
            }
            Some(None) => Err(error!(Invalid, "the function @{name:.80} has no body")),
            None => Err(error!(Invalid, "there is no function @{name:.80}")),
        }
    }

    fn has_same_types(&self, these: &[Value], those: &[Value]) -> bool {
        let type_of = |value: &Value| &self.types[value.0];
        these.iter().map(type_of).eq(those.iter().map(type_of))
    }

    /// Decodes the op with this name, which has neither a dialect nor a version.
    pub(super) fn decode(&mut self, name: &str) -> Result<Op> {
        let op = if let Some(op) = UnaryOp::from_name(name) {
            Op::Unary { op, operand: self.operand()?, accuracy: self.accuracy()? }
        } else if let Some(op) = BinaryOp::from_name(name) {
            let [lhs, rhs] = self.operands()?;
            Op::Binary { op, lhs, rhs }
        } else {
            self.other(name)?
        };
        ensure!(self.regions.is_empty(), Invalid, "it has regions, but takes none");
        Ok(op)
    }

    fn other(&mut self, name: &str) -> Result<Op> {
        let all = || self.operands.to_vec();
        Ok(match name {
            "constant" => {
                let [] = self.operands()?;
                Op::Constant(self.fields.literal(self.fields.get("value")?)?)
            }
            "iota" => {
                let [] = self.operands()?;
                Op::Iota { axis: self.fields.size("iota_dimension")? }
            }
            "fma" => self.operands().map(|[lhs, rhs, addend]| Op::Fma { lhs, rhs, addend })?,
            "compare" => self.compare()?,
            "select" => {
                let [condition, on_true, on_false] = self.operands()?;
                Op::Select { condition, on_true, on_false }
            }
            "clamp" => {
                self.operands().map(|[min, operand, max]| Op::Clamp { min, operand, max })?
            }
            "convert" => Op::Convert { operand: self.operand()? },
            "bitcast_convert" => Op::Bitcast { operand: self.operand()? },
            "reduce_precision" => Op::ReducePrecision {
                operand: self.operand()?,
                exponent_bits: self.fields.size("exponent_bits")?,
                mantissa_bits: self.fields.size("mantissa_bits")?,
            },

            "broadcast_in_dim" => Op::Broadcast {
                operand: self.operand()?,
                axes: self.fields.sizes("broadcast_dimensions")?,
            },
            "broadcast" => self.leading_broadcast()?,
            "reshape" => Op::Reshape { operand: self.operand()? },
            "transpose" => Op::Transpose {
                operand: self.operand()?,
                permutation: self.fields.sizes("permutation")?,
            },
            "reverse" => {
                Op::Reverse { operand: self.operand()?, axes: self.fields.sizes("dimensions")? }
            }
            "slice" => Op::Slice {
                operand: self.operand()?,
                starts: self.fields.sizes("start_indices")?,
                limits: self.fields.sizes("limit_indices")?,
                strides: self.fields.sizes("strides")?,
            },
            "dynamic_slice" => {
                let ([operand], starts) = self.leading()?;
                Op::DynamicSlice { operand, starts, sizes: self.fields.sizes("slice_sizes")? }
            }
            "dynamic_update_slice" => {
                let ([operand, update], starts) = self.leading()?;
                Op::DynamicUpdateSlice { operand, update, starts }
            }
            "concatenate" => {
                Op::Concatenate { inputs: all(), axis: self.fields.size("dimension")? }
            }
            "pad" => self.pad()?,
            "gather" => self.gather()?,
            "scatter" => self.scatter()?,
            "get_dimension_size" => {
                Op::DimensionSize { operand: self.operand()?, axis: self.fields.size("dimension")? }
            }

            "dot" => self.matrix_product()?,
            "dot_general" => self.dot()?,
            "convolution" => self.convolution()?,
            "fft" => {
                use FftKind::{Forward, Inverse, RealForward, RealInverse};
                let kinds = [Forward, Inverse, RealForward, RealInverse];
                let kind = self.fields.get("fft_type")?;
                Op::Fft {
                    operand: self.operand()?,
                    kind: self.fields.choice(kind, code::FFT_KIND, 0, &kinds)?,
                    lengths: self.fields.sizes("fft_length")?,
                }
            }
            "cholesky" => {
                Op::Cholesky { operand: self.operand()?, lower: self.fields.flag("lower")? }
            }
            "triangular_solve" => {
                let [a, b] = self.operands()?;
                let choices = [Transpose::None, Transpose::Plain, Transpose::Adjoint];
                let transpose = self.fields.get("transpose_a")?;
                Op::TriangularSolve {
                    a,
                    b,
                    left_side: self.fields.flag("left_side")?,
                    lower: self.fields.flag("lower")?,
                    unit_diagonal: self.fields.flag("unit_diagonal")?,
                    transpose_a: self.fields.choice(transpose, code::TRANSPOSE, 1, &choices)?,
                }
            }
            "batch_norm_inference" | "batch_norm_training" | "batch_norm_grad" => {
                self.batch_norm(name)?
            }

            "reduce" => {
                let (inputs, inits) = self.halves();
                let axes = self.fields.sizes("dimensions")?;
                Op::Reduce { inputs, inits, axes, body: self.region()? }
            }
            "reduce_window" => {
                let (inputs, inits) = self.halves();
                let sizes = self.fields.sizes("window_dimensions")?;
                let window = self.window(&sizes, "base_dilations", "window_dilations")?;
                Op::ReduceWindow { inputs, inits, window, body: self.region()? }
            }
            "select_and_scatter" => {
                let [operand, source, init] = self.operands()?;
                let sizes = self.fields.sizes("window_dimensions")?;
                let window = self.window(&sizes, "base_dilations", "window_dilations")?;
                let [select, scatter] = self.regions()?;
                Op::SelectAndScatter { operand, source, init, window, select, scatter }
            }
            "sort" => {
                // A negative axis counts from the end.
                let axis = self.fields.integer("dimension")?;
                let axis = if axis < 0 { axis + self.tensor(0)?.rank() as i64 } else { axis };
                Op::Sort {
                    inputs: all(),
                    axis: to_size(axis, "dimension")?,
                    is_stable: self.fields.flag("is_stable")?,
                    comparator: self.region()?,
                }
            }
            "map" => {
                let axes = self.fields.sizes("dimensions")?;
                let is_all = axes.into_iter().eq(0..self.tensor(0)?.rank());
                ensure!(is_all, Invalid, "it does not map over all axes in order");
                Op::Map { inputs: all(), body: self.region()? }
            }

            "rng_bit_generator" => {
                let choices = [RngAlgorithm::Default, RngAlgorithm::ThreeFry, RngAlgorithm::Philox];
                let field = self.fields.get("rng_algorithm")?;
                let algorithm = self.fields.choice(field, code::RNG_ALGORITHM, 0, &choices)?;
                Op::RngBitGenerator { algorithm, state: self.operand()? }
            }
            "rng" => {
                let [a, b, shape] = self.operands()?;
                let choices = [Distribution::Uniform, Distribution::Normal];
                let field = self.fields.get("rng_distribution")?;
                let distribution = self.fields.choice(field, code::DISTRIBUTION, 1, &choices)?;
                Op::Rng { distribution, a, b, shape }
            }

            "while" => {
                let inits = all();
                self.regions().map(|[condition, body]| Op::While { inits, condition, body })?
            }
            "if" => {
                let condition = self.operand()?;
                self.regions().map(|[on_true, on_false]| Op::If { condition, on_true, on_false })?
            }
            "case" => Op::Case { index: self.operand()?, branches: mem::take(self.regions) },
            "call" => {
                Op::Call { arguments: all(), callee: self.callee(self.fields.get("callee")?)? }
            }
            "composite" => self.composite()?,
            "custom_call" => self.custom_call()?,
            "scope" => {
                let keeps_types = |body: &Region| {
                    self.has_same_types(self.operands, &body.parameters)
                        && self.has_same_types(self.results, &body.returned)
                };
                let is_whole = self.regions.iter().all(keeps_types);
                ensure!(is_whole, Unsupported, "it splits its operands over several devices");
                Op::Scope { arguments: all(), body: self.region()? }
            }
            "identity" => match *self.operands {
                [operand] if self.has_same_types(self.operands, self.results) => {
                    Op::Identity { operand }
                }
                _ => return Err(error!(Unsupported, "it changes the type of its operand")),
            },
            "optimization_barrier" => Op::OptimizationBarrier { operands: all() },
            "tuple" => Op::Tuple { elements: all() },
            "get_tuple_element" => {
                Op::TupleElement { tuple: self.operand()?, index: self.fields.size("index")? }
            }
            "after_all" => Op::AfterAll { tokens: all() },
            "create_token" => self.operands().map(|[]| Op::AfterAll { tokens: Vec::new() })?,
            "send" => {
                let mut inputs = all();
                let token = inputs.pop().ok_or_else(|| error!(Invalid, "it has no token"))?;
                Op::Send { inputs, token, channel: self.channel()? }
            }
            "recv" => Op::Recv { token: self.operand()?, channel: self.channel()? },

            "replica_id" => self.operands().map(|[]| Op::ReplicaId)?,
            "partition_id" => self.operands().map(|[]| Op::PartitionId)?,
            "all_reduce" => {
                Op::AllReduce { operands: all(), groups: self.groups()?, body: self.region()? }
            }
            "all_gather" => Op::AllGather {
                operands: all(),
                axis: self.fields.size("all_gather_dim")?,
                groups: self.groups()?,
            },
            "all_to_all" => Op::AllToAll {
                operands: all(),
                split_axis: self.fields.size("split_dimension")?,
                concat_axis: self.fields.size("concat_dimension")?,
                split_count: self.fields.size("split_count")?,
                groups: self.groups()?,
            },
            "reduce_scatter" => Op::ReduceScatter {
                operand: self.operand()?,
                axis: self.fields.size("scatter_dimension")?,
                groups: self.groups()?,
                body: self.region()?,
            },
            "collective_broadcast" => self.collective_broadcast()?,
            "collective_permute" => {
                const NAME: &str = "source_target_pairs";
                let pair = |[from, to]: [i64; 2]| Ok([to_size(from, NAME)?, to_size(to, NAME)?]);
                let pairs =
                    self.fields.pairs(NAME)?.into_iter().map(pair).collect::<Result<_>>()?;
                Op::CollectivePermute { operand: self.operand()?, pairs }
            }
            _ => return Err(error!(Unsupported, "it is not supported within a function")),
        })
    }
}
