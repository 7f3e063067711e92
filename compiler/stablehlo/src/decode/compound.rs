//! The ops and the fields that take more than a few lines to decode.

use super::fields::{Field, Fields, code, to_size};
use super::ops::OpDecoder;
use super::types::AnyType;
use crate::bytecode::Cursor;
use crate::error::{ensure, error};
use crate::limits::MOST_RANK;
use crate::{
    Accuracy, Alias, Channel, ConvolutionDimensions, CustomCall, Direction, DotAlgorithm,
    DotDimensions, ElementKind, GatherDimensions, Groups, Op, Padding, Precision, Result,
    ScatterDimensions, WindowAxis,
};

/// A window's list with one entry for each of `rank` axes. StableHLO ignores the length of a list
/// that has only the default.
fn for_each_axis<T>(list: Vec<T>, rank: usize, default: T, name: &str) -> Result<Vec<T>>
where
    T: Copy + PartialEq,
{
    if list.iter().all(|entry| *entry == default) {
        return Ok(vec![default; rank]);
    }
    ensure!(list.len() == rank, Invalid, "its {name} has {} entries, not {rank}", list.len());
    Ok(list)
}

impl OpDecoder<'_, '_> {
    pub(super) fn accuracy(&mut self) -> Result<Accuracy> {
        let fields = &self.fields;
        let Some(field) = fields.optional("result_accuracy") else { return Ok(Accuracy::Default) };
        let Some(mut data) = fields.data(field, code::ACCURACY)? else {
            return Err(fields.mismatch(field, "an accuracy"));
        };
        let tolerance = Accuracy::Tolerance {
            absolute: f64::from_bits(data.signed()? as u64),
            relative: f64::from_bits(data.signed()? as u64),
            ulps: data.signed()?,
        };
        let choices = [Accuracy::Default, Accuracy::Highest, tolerance];
        fields.choice(Fields::part(field, &mut data)?, code::ACCURACY_MODE, 0, &choices)
    }

    pub(super) fn compare(&mut self) -> Result<Op> {
        use Direction::{Eq, Ge, Gt, Le, Lt, Ne};
        use ElementKind::{Bool, Complex, Float, Signed, Unsigned};
        const TOTAL_ORDER: u64 = 2;

        let [lhs, rhs] = self.operands()?;
        let fields = &self.fields;
        let field = fields.get("comparison_direction")?;
        let direction = fields.choice(field, code::DIRECTION, 0, &[Eq, Ne, Ge, Gt, Le, Lt])?;
        // But for the total order, the kind of comparison only repeats the kind of the elements.
        let comparison = fields.choice_number(fields.get("compare_type")?, code::COMPARE_TYPE)?;
        let fits = matches!(
            (comparison, self.tensor(0)?.element.kind()),
            (0, _)
                | (1, Float | Complex)
                | (TOTAL_ORDER, Float)
                | (3, Signed)
                | (4, Unsigned | Bool)
        );
        ensure!(fits, Unsupported, "its compare_type does not suit its elements");
        Ok(Op::Compare { direction, total_order: comparison == TOTAL_ORDER, lhs, rhs })
    }

    /// The older `broadcast`, which adds axes at the front.
    pub(super) fn leading_broadcast(&mut self) -> Result<Op> {
        let added = self.fields.sizes("broadcast_sizes")?;
        let dims = [&added[..], &self.tensor(0)?.dims].concat();
        let result = self.results.first().and_then(|value| self.types[value.0].as_tensor());
        let fits = result.is_some_and(|result| *result.dims == dims);
        ensure!(fits, Invalid, "its result does not have the sizes that it adds");
        Ok(Op::Broadcast { operand: self.operand()?, axes: (added.len()..dims.len()).collect() })
    }

    pub(super) fn pad(&mut self) -> Result<Op> {
        let [operand, value] = self.operands()?;
        let low = self.fields.integers("edge_padding_low")?;
        let high = self.fields.integers("edge_padding_high")?;
        let interior = self.fields.sizes("interior_padding")?;
        let rank = low.len();
        ensure!(
            high.len() == rank && interior.len() == rank,
            Invalid,
            "its lists differ in length"
        );
        let axis = |at: usize| Padding { low: low[at], high: high[at], interior: interior[at] };
        Ok(Op::Pad { operand, value, padding: (0..rank).map(axis).collect() })
    }

    pub(super) fn gather(&mut self) -> Result<Op> {
        let [operand, indices] = self.operands()?;
        let fields = &mut self.fields;
        let dimensions = GatherDimensions {
            offset_dims: fields.sizes("offset_dims")?,
            collapsed_slice_dims: fields.sizes("collapsed_slice_dims")?,
            operand_batching_dims: fields.sizes_or_empty("operand_batching_dims")?,
            start_indices_batching_dims: fields.sizes_or_empty("start_indices_batching_dims")?,
            start_index_map: fields.sizes("start_index_map")?,
            index_vector_dim: fields.size("index_vector_dim")?,
        };
        let slice_sizes = fields.sizes("slice_sizes")?;
        let indices_are_sorted = fields.flag("indices_are_sorted")?;
        Ok(Op::Gather { operand, indices, dimensions, slice_sizes, indices_are_sorted })
    }

    pub(super) fn scatter(&mut self) -> Result<Op> {
        let count = self.operands.len() / 2;
        let (inputs, [indices, updates @ ..]) = self.operands.split_at(count) else {
            return Err(error!(Invalid, "it has no operands"));
        };
        let fields = &mut self.fields;
        let dimensions = ScatterDimensions {
            update_window_dims: fields.sizes("update_window_dims")?,
            inserted_window_dims: fields.sizes("inserted_window_dims")?,
            input_batching_dims: fields.sizes_or_empty("input_batching_dims")?,
            scatter_indices_batching_dims: fields
                .sizes_or_empty("scatter_indices_batching_dims")?,
            scatter_dims_to_operand_dims: fields.sizes("scatter_dims_to_operand_dims")?,
            index_vector_dim: fields.size("index_vector_dim")?,
        };
        Ok(Op::Scatter {
            inputs: inputs.to_vec(),
            indices: *indices,
            updates: updates.to_vec(),
            dimensions,
            indices_are_sorted: fields.flag("indices_are_sorted")?,
            unique_indices: fields.flag("unique_indices")?,
            body: self.region()?,
        })
    }

    fn precision(&mut self) -> Result<[Precision; 2]> {
        let listed = self.fields.elements("precision_config")?;
        ensure!(listed.len() <= 2, Invalid, "it has {} precisions for two operands", listed.len());
        let choices = [Precision::Default, Precision::High, Precision::Highest];
        let mut precision = [Precision::Default; 2];
        for (slot, field) in precision.iter_mut().zip(listed) {
            *slot = self.fields.choice(field, code::PRECISION, 0, &choices)?;
        }
        Ok(precision)
    }

    /// The older `dot`, of vectors and matrices.
    pub(super) fn matrix_product(&mut self) -> Result<Op> {
        let [lhs, rhs] = self.operands()?;
        let ranks = [self.tensor(0)?.rank(), self.tensor(1)?.rank()];
        ensure!(matches!(ranks, [1 | 2, 1 | 2]), Invalid, "its operands have the ranks {ranks:?}");
        let dimensions = DotDimensions {
            lhs_contracting: vec![ranks[0] - 1],
            rhs_contracting: vec![0],
            ..DotDimensions::default()
        };
        Ok(Op::Dot { lhs, rhs, dimensions, precision: self.precision()?, algorithm: None })
    }

    pub(super) fn dot(&mut self) -> Result<Op> {
        let fields = &mut self.fields;
        for name in ["block_scaling_config", "sparsity_config"] {
            ensure!(!fields.is_given(name)?, Unsupported, "it has a {name}");
        }
        let dimensions = DotDimensions {
            lhs_batching: fields.sizes("lhs_batching_dimensions")?,
            rhs_batching: fields.sizes("rhs_batching_dimensions")?,
            lhs_contracting: fields.sizes("lhs_contracting_dimensions")?,
            rhs_contracting: fields.sizes("rhs_contracting_dimensions")?,
        };
        let algorithm = self.algorithm()?;
        let [lhs, rhs] = self.operands()?;
        Ok(Op::Dot { lhs, rhs, dimensions, precision: self.precision()?, algorithm })
    }

    fn algorithm(&mut self) -> Result<Option<DotAlgorithm>> {
        let fields = &mut self.fields;
        if !fields.is_given("accumulation_type")? {
            return Ok(None);
        }
        let mut type_name = |name: &str| match fields.held_type(fields.get(name)?)? {
            Some(AnyType::Element(element)) => Ok(element.name()),
            Some(AnyType::Tf32) => Ok("tf32"),
            _ => Err(error!(Unsupported, "its {name} is not known")),
        };
        Ok(Some(DotAlgorithm {
            operand_types: [type_name("lhs_precision_type")?, type_name("rhs_precision_type")?],
            accumulation_type: type_name("accumulation_type")?,
            components: [fields.size("lhs_component_count")?, fields.size("rhs_component_count")?],
            products: fields.size("num_primitive_operations")?,
            allows_imprecise_accumulation: fields.flag("allow_imprecise_accumulation")?,
        }))
    }

    /// A window with these sizes. The ops differ in the names of their two lists of dilations.
    pub(super) fn window(
        &mut self,
        sizes: &[usize],
        base_dilations: &str,
        window_dilations: &str,
    ) -> Result<Vec<WindowAxis>> {
        let rank = sizes.len();
        ensure!(rank <= MOST_RANK, Invalid, "its window has {rank} dimensions");
        let fields = &mut self.fields;
        let padding = for_each_axis(fields.pairs("padding")?, rank, [0, 0], "padding")?;
        let mut list =
            |name: &str, default| for_each_axis(fields.sizes_or_empty(name)?, rank, default, name);
        let strides = list("window_strides", 1)?;
        let base_dilations = list(base_dilations, 1)?;
        let window_dilations = list(window_dilations, 1)?;
        let reversed = list("window_reversal", 0)?;
        let axis = |at: usize| WindowAxis {
            size: sizes[at],
            stride: strides[at],
            low: padding[at][0],
            high: padding[at][1],
            base_dilation: base_dilations[at],
            window_dilation: window_dilations[at],
            reversed: reversed[at] != 0,
        };
        Ok((0..rank).map(axis).collect())
    }

    pub(super) fn convolution(&mut self) -> Result<Op> {
        let [lhs, rhs] = self.operands()?;
        let fields = &mut self.fields;
        let dimensions = Box::new(ConvolutionDimensions {
            input_batch: fields.size("input_batch_dimension")?,
            input_feature: fields.size("input_feature_dimension")?,
            input_spatial: fields.sizes("input_spatial_dimensions")?,
            kernel_input_feature: fields.size("kernel_input_feature_dimension")?,
            kernel_output_feature: fields.size("kernel_output_feature_dimension")?,
            kernel_spatial: fields.sizes("kernel_spatial_dimensions")?,
            output_batch: fields.size("output_batch_dimension")?,
            output_feature: fields.size("output_feature_dimension")?,
            output_spatial: fields.sizes("output_spatial_dimensions")?,
        });
        let kernel = self.tensor(1)?;
        let size = |&axis: &usize| {
            let size = kernel.dims.get(axis).copied();
            size.ok_or_else(|| error!(Invalid, "its kernel, a {kernel}, has no axis {axis}"))
        };
        let sizes = dimensions.kernel_spatial.iter().map(size).collect::<Result<Vec<_>>>()?;
        Ok(Op::Convolution {
            lhs,
            rhs,
            dimensions,
            window: self.window(&sizes, "lhs_dilation", "rhs_dilation")?,
            feature_groups: self.fields.size("feature_group_count")?,
            batch_groups: self.fields.size("batch_group_count")?,
            precision: self.precision()?,
        })
    }

    pub(super) fn batch_norm(&mut self, name: &str) -> Result<Op> {
        let epsilon = self.fields.float("epsilon")?;
        let feature_axis = self.fields.size("feature_index")?;
        Ok(match name {
            "batch_norm_inference" => {
                let [operand, scale, offset, mean, variance] = self.operands()?;
                Op::BatchNormInference {
                    operand,
                    scale,
                    offset,
                    mean,
                    variance,
                    epsilon,
                    feature_axis,
                }
            }
            "batch_norm_training" => {
                let [operand, scale, offset] = self.operands()?;
                Op::BatchNormTraining { operand, scale, offset, epsilon, feature_axis }
            }
            _ => {
                let [operand, scale, mean, variance, grad_output] = self.operands()?;
                Op::BatchNormGrad {
                    operand,
                    scale,
                    mean,
                    variance,
                    grad_output,
                    epsilon,
                    feature_axis,
                }
            }
        })
    }

    pub(super) fn composite(&mut self) -> Result<Op> {
        let decomposition = self.callee(self.fields.get("decomposition")?)?;
        let fields = &mut self.fields;
        let name = fields.text(fields.get("name")?)?;
        let version = fields.optional("version").map_or(Ok(0), |_| fields.integer("version"))?;
        let attributes = match fields.optional("composite_attributes") {
            Some(field) => fields.dictionary(field)?,
            None => Default::default(),
        };
        // Its regions are for a compiler that knows the name. The decomposition does without them.
        self.regions.clear();
        let arguments = self.operands.to_vec();
        Ok(Op::Composite { name, version, attributes, decomposition, arguments })
    }

    pub(super) fn custom_call(&mut self) -> Result<Op> {
        for field in self.fields.elements("called_computations")? {
            self.callee(field)?;
        }
        let has_tilings = !self.fields.elements("result_tilings")?.is_empty();
        ensure!(!has_tilings, Unsupported, "it has result_tilings");
        let aliases = self.fields.elements("output_operand_aliases")?;
        let aliases = aliases.into_iter().map(|it| self.alias(it)).collect::<Result<_>>()?;
        let fields = &mut self.fields;
        let mut layouts = |name: &str| -> Result<Vec<_>> {
            fields.elements(name)?.into_iter().map(|it| fields.sizes_of(it)).collect()
        };
        Ok(Op::CustomCall(Box::new(CustomCall {
            operand_layouts: layouts("operand_layouts")?,
            result_layouts: layouts("result_layouts")?,
            target: fields.text(fields.get("call_target_name")?)?,
            operands: self.operands.to_vec(),
            has_side_effect: fields.flag("has_side_effect")?,
            config: fields.attribute(fields.get("backend_config")?)?,
            api_version: fields.choice_number(fields.get("api_version")?, code::API_VERSION)?,
            callees: self.callees.clone(),
            aliases,
        })))
    }

    fn alias(&mut self, field: Field) -> Result<Alias> {
        let Some(mut data) = self.fields.data(field, code::ALIAS)? else {
            return Err(self.fields.mismatch(field, "a list of aliases"));
        };
        self.fields.entries.budget.spend(data.rest().len())?;
        let index = |data: &mut Cursor<'_>| to_size(data.signed()?, "alias");
        Ok(Alias {
            result_path: data.list(index)?,
            operand: index(&mut data)?,
            operand_path: data.list(index)?,
        })
    }

    pub(super) fn channel(&mut self) -> Result<Channel> {
        let fields = &mut self.fields;
        if let Some(pairs) = fields.optional("source_target_pairs") {
            let is_empty = fields.literal(pairs)?.ty().count() == 0;
            ensure!(is_empty, Unsupported, "it is between devices");
        }
        let id = fields.integer("channel_id")?;
        Ok(Channel { id, is_host_transfer: fields.flag("is_host_transfer")? })
    }

    pub(super) fn collective_broadcast(&mut self) -> Result<Op> {
        const DYNAMIC_ROOT: &str = "has_dynamic_root";
        let is_dynamic = self.fields.is_given(DYNAMIC_ROOT)? && self.fields.flag(DYNAMIC_ROOT)?;
        match *self.operands {
            [operand] if !is_dynamic => {
                Ok(Op::CollectiveBroadcast { operand, groups: self.groups()? })
            }
            _ => Err(error!(Unsupported, "it has several operands, or a dynamic root")),
        }
    }

    pub(super) fn groups(&mut self) -> Result<Groups> {
        /// This fills up the rows of the smaller groups.
        const NO_DEVICE: i64 = -1;
        let field = self.fields.get("replica_groups")?;
        if self.fields.data(field, code::MESH_AXES)?.is_some() {
            return Ok(Groups::MeshAxes);
        }
        let (dims, devices) = self.fields.tensor(field, 2)?;
        let group = |row: &[i64]| {
            let devices = row.iter().filter(|&&device| device != NO_DEVICE);
            devices.map(|&device| to_size(device, "replica_groups")).collect()
        };
        devices.chunks(dims[1].max(1)).map(group).collect::<Result<_>>().map(Groups::Listed)
    }
}
