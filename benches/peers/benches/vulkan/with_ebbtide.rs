//! Ebbtide's side of the comparison. It makes one launch at a time, and leaves batching and
//! barriers to the runtime.

use std::time::Instant;

use ebbtide::{Array, Client, Kernel, Source, Stream};

use crate::{ADD, Churn, DISPATCHES, DOUBLE, Dispatch, ITEMS, TEMPORARY_BYTES, input};

pub struct Ebbtide {
    stream: Stream,
    add: Kernel,
    double: Kernel,
    x: Array,
}

impl Ebbtide {
    pub fn new() -> Self {
        let client = Client::builder().platform("vulkan").build().unwrap();
        let [add, double] = [ADD, DOUBLE].map(|code| client.kernel(Source::wgsl(code)).unwrap());
        let stream = client.stream().unwrap();
        let x = stream.put(input(), [ITEMS]).unwrap();
        Self { stream, add, double, x }
    }

    pub fn device_name(&self) -> &str {
        self.stream.device().device_kind()
    }
}

impl Dispatch for Ebbtide {
    const NAME: &str = "ebbtide";
    type Outputs = Vec<Array>;

    fn outputs(&self, count: usize) -> Vec<Array> {
        (0..count).map(|_| self.stream.zeros::<f32>([ITEMS]).unwrap()).collect()
    }

    fn add(&self, outputs: &Vec<Array>, repeats: usize) -> Instant {
        let mut last = None;
        for y in outputs {
            for _ in 0..repeats {
                last = Some(self.stream.launch(&self.add, ITEMS, (&self.x, y)).unwrap());
            }
        }
        let enqueued = Instant::now();
        last.unwrap().wait().unwrap();
        enqueued
    }

    fn read(&self, outputs: &Vec<Array>) -> Vec<f32> {
        self.read_temporaries(outputs)
    }
}

impl Churn for Ebbtide {
    type Temporary = Array;

    fn churn(&self, mut used: impl FnMut(Array)) -> Instant {
        let mut last = None;
        for _ in 0..DISPATCHES {
            let y = self.stream.empty::<f32>([TEMPORARY_BYTES as usize / 4]).unwrap();
            last = Some(self.stream.launch(&self.double, ITEMS, (&self.x, &y)).unwrap());
            used(y);
        }
        let enqueued = Instant::now();
        last.unwrap().wait().unwrap();
        enqueued
    }

    fn read_temporaries(&self, temporaries: &[Array]) -> Vec<f32> {
        let head = |y: &Array| y.to_vec::<f32>().unwrap().into_iter().take(ITEMS);
        temporaries.iter().flat_map(head).collect()
    }
}
