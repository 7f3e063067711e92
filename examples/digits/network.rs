//! The network's arithmetic, as kernel launches. It is written once, for any [`Recorder`], so the
//! same code runs on a stream and builds a graph.
//!
//! On a stream, each temporary array is dropped while the kernels that use it may still be queued.
//! The runtime keeps its memory until they are done with it.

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

/// A matrix or its transpose, as an operand of a product. Transposing only swaps the strides.
struct Operand<'a, M> {
    matrix: &'a M,
    rows: usize,
    columns: usize,
    /// How many elements apart two consecutive rows are.
    down: u32,
    /// How many elements apart two consecutive columns are.
    across: u32,
}

pub(crate) struct Network<'a, R> {
    pub(crate) kernels: &'a Kernels,
    pub(crate) recorder: &'a mut R,
    /// How many rows the current batch has, over all the processes.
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
        Operand { matrix, rows, columns, down: columns as u32, across: 1 }
    }

    fn transposed(matrix: &M) -> Operand<'_, M> {
        let Operand { rows, columns, down, across, .. } = Self::plain(matrix);
        Operand { matrix, rows: columns, columns: rows, down: across, across: down }
    }

    fn product(&mut self, a: Operand<M>, b: Operand<M>) -> Result<M> {
        let out = self.recorder.empty([a.rows, b.columns])?;
        let inner = a.columns as u32;
        let columns = b.columns as u32;
        let args = (a.matrix, b.matrix, &out, inner, columns, a.down, a.across, b.down, b.across);
        self.recorder.launch(&self.kernels.product, a.rows * b.columns, args)?;
        Ok(out)
    }

    /// Returns a layer's outputs, raised to at least `floor`. A floor of 0 is a ReLU, and
    /// `f32::MIN` leaves them as they are.
    fn forward(&mut self, [weights, bias]: [&M; 2], input: &M, floor: f32) -> Result<M> {
        let out = self.product(Self::plain(input), Self::plain(weights))?;
        let args = (bias, &out, floor, Self::size(bias) as u32);
        self.recorder.launch(&self.kernels.activate, Self::size(&out), args)?;
        Ok(out)
    }

    /// Updates a layer, given its `input` and `slope`, the gradient of the loss at its output. The
    /// bias's gradient is the sum of the rows of `slope`, computed as a product with a row of ones.
    fn descend(&mut self, [weights, bias]: [&M; 2], input: &M, slope: &M) -> Result<()> {
        let ones = self.recorder.empty([1, R::shape(input)[0]])?;
        self.recorder.fill(&ones, 1.0)?;
        for (values, by) in [(weights, Self::transposed(input)), (bias, Self::plain(&ones))] {
            let gradient = self.product(by, Self::plain(slope))?;
            self.recorder.sum_over_processes(&gradient)?;
            self.recorder.launch(
                &self.kernels.update,
                Self::size(values),
                (&gradient, values, RATE),
            )?;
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
        // `cross_entropy` overwrites these scores with the gradient of the loss.
        let slope = self.forward([w2, b2], &hidden, f32::MIN)?;
        self.recorder.launch(
            &self.kernels.cross_entropy,
            rows,
            (labels, &slope, losses, 1.0 / self.batch as f32),
        )?;
        let back = self.product(Self::plain(&slope), Self::transposed(w2))?;
        self.recorder.launch(&self.kernels.mask, Self::size(&back), (&hidden, &back))?;
        self.descend([w2, b2], &hidden, &slope)?;
        self.descend([w1, b1], pixels, &back)
    }
}

impl Network<'_, Stream> {
    /// Returns the likeliest digit for each row of `pixels`. This waits for the device.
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

/// Builds one training step on a batch of `rows` rows, as a graph.
///
/// The graph takes parameters with the shapes of `like`, then the pixels, then the labels. The
/// parameters are donated, so it updates them in place and returns them. It gives each row's loss
/// to the output callback 0.
pub(crate) fn step(kernels: &Kernels, like: &Parameters<Array>, rows: usize) -> Result<Graph> {
    let mut graph = Graph::new("step");
    let [w1, b1, w2, b2] = like.each_ref().map(|it| graph.parameter::<f32>(it.shape()));
    let parameters = [w1?, b1?, w2?, b2?];
    let pixels = graph.parameter::<f32>([rows, PIXELS])?;
    let labels = graph.parameter::<u32>([rows])?;
    let losses = graph.temporary::<f32>([rows])?;
    Network { kernels, recorder: &mut graph, batch: rows }.learn(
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
