//! Where the network's commands go: to a stream, or into a graph.

use ebbtide::{Args, Array, Graph, Kernel, ReduceOp, Result, Stream, Value};

/// The commands that the network needs. A [`Stream`] queues each at once, on arrays. A [`Graph`]
/// adds each as a node, on values that stand for arrays.
pub(crate) trait Recorder {
    type Matrix;

    fn shape(matrix: &Self::Matrix) -> [usize; 2];
    fn empty(&mut self, shape: [usize; 2]) -> Result<Self::Matrix>;
    fn fill(&mut self, matrix: &Self::Matrix, value: f32) -> Result<()>;
    fn sum_over_processes(&mut self, matrix: &Self::Matrix) -> Result<()>;
    fn launch<'a>(
        &mut self,
        kernel: &Kernel,
        size: usize,
        args: impl Args<'a, Self::Matrix>,
    ) -> Result<()>
    where
        Self::Matrix: 'a;
}

impl Recorder for Stream {
    type Matrix = Array;

    fn shape(matrix: &Array) -> [usize; 2] {
        [matrix.shape()[0], matrix.shape()[1]]
    }

    fn empty(&mut self, shape: [usize; 2]) -> Result<Array> {
        Stream::empty::<f32>(self, shape)
    }

    fn fill(&mut self, matrix: &Array, value: f32) -> Result<()> {
        Stream::fill(self, matrix, value).map(drop)
    }

    fn sum_over_processes(&mut self, matrix: &Array) -> Result<()> {
        if self.client().process_count() > 1 {
            self.all_reduce(matrix, ReduceOp::Sum)?;
        }
        Ok(())
    }

    fn launch<'a>(&mut self, kernel: &Kernel, size: usize, args: impl Args<'a>) -> Result<()> {
        Stream::launch(self, kernel, size, args).map(drop)
    }
}

impl Recorder for Graph {
    type Matrix = Value;

    fn shape(matrix: &Value) -> [usize; 2] {
        [matrix.shape()[0], matrix.shape()[1]]
    }

    fn empty(&mut self, shape: [usize; 2]) -> Result<Value> {
        self.temporary::<f32>(shape)
    }

    fn fill(&mut self, matrix: &Value, value: f32) -> Result<()> {
        Graph::fill(self, matrix, value);
        Ok(())
    }

    /// Does nothing, because this example uses graphs only when there is a single process.
    fn sum_over_processes(&mut self, _: &Value) -> Result<()> {
        Ok(())
    }

    fn launch<'a>(
        &mut self,
        kernel: &Kernel,
        size: usize,
        args: impl Args<'a, Value>,
    ) -> Result<()> {
        Graph::launch(self, kernel, size, args);
        Ok(())
    }
}
