//! The network, as launches. On a stream, every temporary is dropped while it is still in flight.

use ebbtide::{Arg, Array, Graph, Result, Stream};

use crate::data::{CLASSES, PIXELS};
use crate::kernels::Kernels;
use crate::recorder::Recorder;

const HIDDEN: usize = 64;
const RATE: f32 = 0.3;

/// The weights and bias of the hidden layer, and then of the output layer.
pub(crate) type Parameters<M> = [M; 4];

/// He initialisation, with normal numbers by the Box-Muller transform.
pub(crate) fn initialise(stream: &Stream, random: &mut fastrand::Rng) -> Result<Parameters<Array>> {
    let mut weights = |inputs: usize, outputs: usize| {
        let weight = |_| {
            let radius = (-2.0 * (1.0 - random.f32()).ln()).sqrt();
            radius * (std::f32::consts::TAU * random.f32()).cos() * (2.0 / inputs as f32).sqrt()
        };
        stream.put((0..inputs * outputs).map(weight).collect::<Vec<f32>>(), [inputs, outputs])
    };
    let bias = |outputs| stream.zeros::<f32>([1, outputs]);
    Ok([weights(PIXELS, HIDDEN)?, bias(HIDDEN)?, weights(HIDDEN, CLASSES)?, bias(CLASSES)?])
}

/// A matrix, or its transpose: the array, its rows and columns, and the steps between those.
type Operand<'a, M> = (&'a M, [usize; 2], [u32; 2]);

pub(crate) struct Network<'a, R> {
    pub(crate) kernels: &'a Kernels,
    pub(crate) on: &'a mut R,
    /// The rows of the batch, with those that other processes have.
    pub(crate) batch: usize,
}

impl<R: Recorder<Matrix = M>, M> Network<'_, R>
where
    for<'a> &'a M: Into<Arg<'a, M>>,
{
    fn size(matrix: &M) -> usize {
        R::shape(matrix).iter().product()
    }

    fn plain(matrix: &M) -> Operand<'_, M> {
        let [rows, columns] = R::shape(matrix);
        (matrix, [rows, columns], [columns as u32, 1])
    }

    fn transposed(matrix: &M) -> Operand<'_, M> {
        let (_, [rows, columns], [down, across]) = Self::plain(matrix);
        (matrix, [columns, rows], [across, down])
    }

    fn product(
        &mut self,
        (a, [rows, inner], sa): Operand<M>,
        (b, [_, columns], sb): Operand<M>,
    ) -> Result<M> {
        let out = self.on.empty([rows, columns])?;
        let args = (a, b, &out, inner as u32, columns as u32, sa[0], sa[1], sb[0], sb[1]);
        self.on.launch(&self.kernels.product, rows * columns, args)?;
        Ok(out)
    }

    /// The layer's outputs, none lower than `floor`.
    fn forward(&mut self, [weights, bias]: [&M; 2], input: &M, floor: f32) -> Result<M> {
        let out = self.product(Self::plain(input), Self::plain(weights))?;
        let args = (bias, &out, floor, Self::size(bias) as u32);
        self.on.launch(&self.kernels.activate, Self::size(&out), args)?;
        Ok(out)
    }

    fn descend(&mut self, [weights, bias]: [&M; 2], input: &M, slope: &M) -> Result<()> {
        let ones = self.on.empty([1, R::shape(input)[0]])?;
        self.on.fill(&ones, 1.0)?;
        for (values, by) in [(weights, Self::transposed(input)), (bias, Self::plain(&ones))] {
            let gradient = self.product(by, Self::plain(slope))?;
            self.on.sum_over_processes(&gradient)?;
            self.on.launch(&self.kernels.update, Self::size(values), (&gradient, values, RATE))?;
        }
        Ok(())
    }

    /// One step of gradient descent, in place. Each row's loss goes to `losses`.
    pub(crate) fn learn(
        &mut self,
        [w1, b1, w2, b2]: &Parameters<M>,
        pixels: &M,
        labels: &M,
        losses: &M,
    ) -> Result<()> {
        let rows = R::shape(pixels)[0];
        let hidden = self.forward([w1, b1], pixels, 0.0)?;
        // The scores become the slope of the loss in place.
        let slope = self.forward([w2, b2], &hidden, f32::MIN)?;
        self.on.launch(
            &self.kernels.cross_entropy,
            rows,
            (labels, &slope, losses, 1.0 / self.batch as f32),
        )?;
        let back = self.product(Self::plain(&slope), Self::transposed(w2))?;
        self.on.launch(&self.kernels.mask, Self::size(&back), (&hidden, &back))?;
        self.descend([w2, b2], &hidden, &slope)?;
        self.descend([w1, b1], pixels, &back)
    }
}

impl Network<'_, Stream> {
    pub(crate) fn classify(
        &mut self,
        [w1, b1, w2, b2]: &Parameters<Array>,
        pixels: &Array,
    ) -> Result<Vec<u32>> {
        let hidden = self.forward([w1, b1], pixels, 0.0)?;
        let scores = self.forward([w2, b2], &hidden, f32::MIN)?;
        let best = |row: &[f32]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
        Ok(scores.to_vec()?.chunks(CLASSES).filter_map(best).map(|class| class as u32).collect())
    }
}

/// One step for a batch of `rows`. It takes the parameters, which are donated, and the pixels and labels.
/// It returns the new parameters, and gives the rows' losses to the output callback 0.
pub(crate) fn step(kernels: &Kernels, like: &Parameters<Array>, rows: usize) -> Result<Graph> {
    let mut graph = Graph::new("step");
    let [w1, b1, w2, b2] = like.each_ref().map(|it| graph.parameter::<f32>(it.shape()));
    let parameters = [w1?, b1?, w2?, b2?];
    let pixels = graph.parameter::<f32>([rows, PIXELS])?;
    let labels = graph.parameter::<u32>([rows])?;
    let losses = graph.temporary::<f32>([rows])?;
    Network { kernels, on: &mut graph, batch: rows }.learn(
        &parameters,
        &pixels,
        &labels,
        &losses,
    )?;
    graph.output(0, &[Some(&losses)]);
    for parameter in &parameters {
        graph.donate(parameter)?;
        graph.result(parameter);
    }
    Ok(graph)
}
