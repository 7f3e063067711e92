//! The seconds that it takes to compile a graph of 200 small, different C kernels: with an empty
//! cache, and then again with the cache that this has filled.
//!
//! Run it with `cargo bench --bench compile_batch`. The same file is built against earlier commits,
//! so it uses only the released API.

use std::time::Instant;

use ebbtide::{Client, CompileCache, Graph, LoadOptions, Result, Source};

const KERNELS: usize = 200;
const LEN: usize = 64;

/// A chain in which kernel `n` adds `n` to each element.
fn chain() -> Result<Graph> {
    let mut graph = Graph::new("chain");
    let mut last = graph.parameter::<f32>([LEN])?;
    for number in 0..KERNELS {
        let code = format!(
            "#include <stddef.h>
            void add(size_t begin, size_t end, const float *x, float *y) {{
                for (size_t i = begin; i < end; i++) y[i] = x[i] + {number}.0f;
            }}"
        );
        let next = graph.temporary::<f32>([LEN])?;
        // SAFETY: both arrays have an element for each item.
        graph.launch(unsafe { Source::c(&code) }, LEN, (&last, &next));
        last = next;
    }
    graph.result(&last);
    Ok(graph)
}

fn main() -> Result<()> {
    let folder = tempfile::tempdir().expect("there is no temporary folder");
    let client = Client::builder().platform("cpu").build()?;
    client.set_compile_cache(CompileCache::new(folder.path(), 1 << 30))?;
    let graph = chain()?;
    for state in ["cold", "cached"] {
        let start = Instant::now();
        let executable = client.compile(&graph)?;
        println!("{state}: {:.3} s", start.elapsed().as_secs_f64());

        let zeros = client.zeros::<f32>([LEN])?;
        let outputs = client.load(&executable, LoadOptions::new())?.execute(&[&zeros])?.outputs;
        assert_eq!(outputs[0].to_vec::<f32>()?, [(0..KERNELS).sum::<usize>() as f32; LEN]);
    }
    Ok(())
}
