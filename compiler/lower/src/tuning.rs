//! The choices that only timing on a GPU can make well.
//!
//! Lowering times nothing itself. It takes each contest's first variant unless it is told of another,
//! and lists the contests that it has met. The first variants are the ones that suit a desktop GPU.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ebbtide_kernel::DType;
use ebbtide_runtime_core::Result;
use ebbtide_stablehlo::{BinaryOp, DotDimensions};

use crate::flow::{Dataflow, Tensor, count_of};
use crate::import::{Interface, Port};
use crate::ops::{elementwise, fold, movement, products};
use crate::write::{GpuTiles, Sides, TileShape};
use crate::{Device, Lowered};

/// Work on fewer elements than this, or with fewer multiplications, is too quick to be worth timing.
const MIN_ELEMENTS: usize = 1 << 16;
const MIN_MULTIPLICATIONS: usize = 1 << 18;
/// The most elements of a trial's result.
const TRIAL_ELEMENTS: usize = 1 << 19;
const TRIAL_DEPTH: usize = 128;
/// The most terms of one sum that a thread takes when a workgroup shares them.
const MAX_TERMS_EACH: usize = 512;

/// A kind of work for which there are several variants of a kernel. It displays as its name, which
/// changes whenever its variants do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Contest(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// Whether a thread takes four elements, or one.
    Width,
    /// Whether a row of about this length is shared by several subgroups, or by one.
    Rows(usize),
    /// The shape of tile for about this many matrices, rows and columns. If the product
    /// `can_cooperate`, cooperative matrices come before the other variants.
    Product { sizes: [usize; 3], is_rhs_along_depth: bool, can_cooperate: bool },
}

/// The variant that has won each contest.
pub type Choices = BTreeMap<Contest, usize>;

fn tile_shapes(device: &Device) -> [TileShape; 4] {
    let across = device.max_threads.min(256) as usize / 16;
    let subgroup = device.subgroup_size as usize;
    [
        TileShape { threads: [across, 16], fours: [1, 1], staged: 16 },
        TileShape { threads: [across, 16], fours: [2, 2], staged: 8 },
        TileShape { threads: [8, 8], fours: [1, 1], staged: 16 },
        TileShape { threads: [1, subgroup], fours: [4, 1], staged: 0 },
    ]
}

impl Contest {
    /// The number of variants.
    pub fn variants(self) -> usize {
        match self.0 {
            Kind::Product { can_cooperate, .. } => 4 + usize::from(can_cooperate),
            _ => 2,
        }
    }

    /// A small program that shows the speed of `variant`. Its parameters are arrays of floats,
    /// which may hold any finite numbers.
    pub fn trial(self, device: Device, variant: usize) -> Result<Lowered> {
        let mut flow = Dataflow::new(device);
        flow.origin.name = "trial".into();
        let (inputs, result) = self.write_trial(&mut flow);
        flow.check()?;
        let port = |tensor| Port { tensor, is_token: false, is_donated: false };
        let interface = Interface {
            name: self.to_string(),
            parameters: inputs.into_iter().map(port).collect(),
            results: vec![port(result)],
        };
        crate::compile(&flow, &interface, Tuning::forced(&device, self, variant))
    }

    fn write_trial(self, flow: &mut Dataflow) -> (Vec<Tensor>, Tensor) {
        let float = DType::F32;
        match self.0 {
            Kind::Width => {
                let pair = [(); 2].map(|()| flow.input(float, &[TRIAL_ELEMENTS]));
                (pair.to_vec(), elementwise::binary(flow, BinaryOp::Add, pair, float))
            }
            Kind::Rows(length) => {
                let dims = [(TRIAL_ELEMENTS / length).max(64), length];
                let input = flow.input(float, &dims);
                let adder = fold::from_zero(flow, BinaryOp::Add, float);
                let sums = fold::reduce(flow, vec![input], &[1], &adder)[0];
                let spread = movement::broadcast(flow, sums, &dims, &[0]);
                (vec![input], elementwise::binary(flow, BinaryOp::Subtract, [input, spread], float))
            }
            Kind::Product { sizes: [batch, rows, columns], is_rhs_along_depth, can_cooperate } => {
                let float = if can_cooperate { DType::F16 } else { float };
                let lhs = flow.input(float, &[batch, rows, TRIAL_DEPTH]);
                let rhs = match is_rhs_along_depth {
                    true => flow.input(float, &[batch, columns, TRIAL_DEPTH]),
                    false => flow.input(float, &[batch, TRIAL_DEPTH, columns]),
                };
                let mut numbers = DotDimensions::default();
                numbers.lhs_batching = vec![0];
                numbers.rhs_batching = vec![0];
                numbers.lhs_contracting = vec![2];
                numbers.rhs_contracting = vec![1 + usize::from(is_rhs_along_depth)];
                (
                    vec![lhs, rhs],
                    products::dot(flow, [lhs, rhs], float, &[batch, rows, columns], &numbers),
                )
            }
        }
    }
}

impl fmt::Display for Contest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Width => write!(f, "width_1"),
            Kind::Rows(length) => write!(f, "rows_1_{length}"),
            Kind::Product { sizes: [batch, rows, columns], is_rhs_along_depth, can_cooperate } => {
                let layout = if is_rhs_along_depth { "transposed" } else { "plain" };
                let kind = if can_cooperate { "half_product" } else { "product" };
                write!(f, "{kind}_1_{batch}x{rows}x{columns}_{layout}")
            }
        }
    }
}

/// Rounds a size down to one of a few, so that similar work shares a contest.
fn class_of(size: usize, classes: &[usize]) -> usize {
    classes.iter().copied().rfind(|&class| class <= size).unwrap_or(classes[0])
}

/// The choices that one lowering goes by.
pub(crate) struct Tuning<'a> {
    device: &'a Device,
    choices: Choices,
    /// In a trial, the contest and the variant that all work of its kind takes, however small.
    forced: Option<(Contest, usize)>,
    met: RefCell<BTreeSet<Contest>>,
}

impl<'a> Tuning<'a> {
    pub(crate) fn new(device: &'a Device, choices: &Choices) -> Self {
        Self { device, choices: choices.clone(), forced: None, met: RefCell::default() }
    }

    fn forced(device: &'a Device, contest: Contest, variant: usize) -> Self {
        Self { forced: Some((contest, variant)), ..Self::new(device, &Choices::new()) }
    }

    pub(crate) fn met(&self) -> Vec<Contest> {
        self.met.borrow().iter().copied().collect()
    }

    fn choose(&self, kind: Kind, is_worth_timing: bool) -> usize {
        let contest = Contest(kind);
        let variant = match self.forced {
            Some((Contest(forced), variant)) => Some(variant)
                .filter(|_| std::mem::discriminant(&forced) == std::mem::discriminant(&kind)),
            None if is_worth_timing => {
                self.met.borrow_mut().insert(contest);
                self.choices.get(&contest).copied()
            }
            None => None,
        };
        variant.filter(|&it| it < contest.variants()).unwrap_or(0)
    }

    /// How many neighbouring elements a thread takes, where it could take four.
    pub(crate) fn width(&self) -> usize {
        [4, 1][self.choose(Kind::Width, true)]
    }

    /// The threads of a workgroup that has one of `rows`, each of `length` elements. It is a power
    /// of two.
    pub(crate) fn threads_for(&self, rows: usize, length: usize) -> u32 {
        let Device { subgroup_size, max_threads, .. } = *self.device;
        let kind = Kind::Rows(class_of(length, &[64, 512, 4096]));
        let each =
            [4, MAX_TERMS_EACH][self.choose(kind, count_of(&[rows, length]) >= MIN_ELEMENTS)];
        let most = max_threads.min(8 * subgroup_size.max(16));
        (length.div_ceil(each).next_power_of_two().min(most as usize) as u32).max(subgroup_size)
    }

    pub(crate) fn tiles(&self, sides: &Sides<'_>, is_rhs_along_depth: bool) -> GpuTiles {
        let all @ [_, rows, columns, _] = sides.sizes();
        let [row_class, column_class] = [rows, columns].map(|it| class_of(it, &[16, 64, 512]));
        let elements = class_of(count_of(&all[..3]), &[1 << 8, 1 << 14, TRIAL_ELEMENTS]);
        let sizes = [(elements / (row_class * column_class)).max(1), row_class, column_class];
        let are_halves = sides.product.factor_dtype == DType::F16;
        let cooperative = self.device.cooperative_tiles.filter(|_| are_halves);
        let kind =
            Kind::Product { sizes, is_rhs_along_depth, can_cooperate: cooperative.is_some() };
        let variant = self.choose(kind, count_of(&all) >= MIN_MULTIPLICATIONS);
        let others =
            tile_shapes(self.device).map(|it| GpuTiles::InRegisters(it.fitted([rows, columns])));
        let mut variants = cooperative.map(GpuTiles::Cooperative).into_iter().chain(others);
        variants.nth(variant).expect("the contest has this variant")
    }
}
