//! Eight prompts at once with distilgpt2, on the platform in `GPT2_TEST_PLATFORM`.

use std::sync::LazyLock;

use anyhow::Result;
use ebbtide::{Client, ClientBuilder, MemoryStats};
use gpt2::{Choice, PAGE_TOKENS, pages_for};

use crate::transcript::Transcript;
use crate::{CHECKPOINT, WEIGHTS, client};

const COUNT: usize = 4;
/// The keys and values of one page, in all six layers.
const PAGE_BYTES: u64 = (PAGE_TOKENS * 2 * 768 * 6 * size_of::<f32>()) as u64;

static PROMPTS: LazyLock<Vec<Vec<u32>>> = LazyLock::new(|| {
    let lines = include_str!("../../prompts.txt").lines();
    lines.map(|line| CHECKPOINT.encode(line, COUNT).unwrap()).collect()
});

/// What each prompt gets when it is the only one.
static ALONE: LazyLock<Vec<Vec<Choice>>> = LazyLock::new(|| {
    let model = CHECKPOINT.load(&client(Client::builder()).unwrap().stream().unwrap()).unwrap();
    let generate = |prompt: &Vec<u32>| model.generate(prompt, COUNT)?.collect::<Result<_>>();
    PROMPTS.iter().map(generate).collect::<Result<_>>().unwrap()
});

fn pages() -> usize {
    PROMPTS.iter().map(|prompt| pages_for(prompt.len(), COUNT)).sum()
}

/// Serves all the prompts at once, and checks that each gets what it gets alone. Returns the
/// device's statistics after that.
fn serve_together(builder: ClientBuilder) -> Result<MemoryStats> {
    let mut lengths: Vec<_> = PROMPTS.iter().map(Vec::len).collect();
    lengths.sort_unstable();
    lengths.dedup();
    assert_eq!(lengths.len(), 8, "the prompts must differ in length: {lengths:?}");

    let client = client(builder)?;
    let stream = client.stream()?;
    let model = CHECKPOINT.load(&stream)?;
    let mut server = model.serve(8, pages())?;
    let ids = PROMPTS.iter().map(|it| server.submit(it, COUNT)).collect::<Result<Vec<_>>>()?;
    let mut transcript = Transcript::default();
    let mut widest_step = 0;
    while !server.is_idle() {
        widest_step = widest_step.max(transcript.step(&mut server)?.len());
        assert_eq!(client.live_executables()?.len(), 1);
    }
    assert_eq!(widest_step, 8);
    for (id, alone) in ids.iter().zip(&*ALONE) {
        assert_eq!(&transcript.choices[id], alone);
    }
    assert_eq!(server.free_pages(), pages());
    Ok(stream.device().memory_stats()?)
}

#[test]
fn eight_prompts_get_what_they_get_alone_from_one_graph_that_copies_no_weights() -> Result<()> {
    let stats = serve_together(Client::builder())?;
    // Besides the weights and the cache, there is room only for a step's temporaries.
    let held = WEIGHTS + pages() as u64 * PAGE_BYTES;
    assert!((held..held + (8 << 20)).contains(&stats.peak_bytes_in_use), "{stats:?}");
    Ok(())
}

#[test]
fn eight_prompts_get_what_they_get_alone_when_only_half_the_weights_fit() -> Result<()> {
    let stats = serve_together(Client::builder().memory_limit(WEIGHTS / 2).spill(true))?;
    assert!(stats.peak_bytes_reserved <= WEIGHTS / 2, "{stats:?}");
    assert!(stats.bytes_spilled >= WEIGHTS / 2, "{stats:?}");
    Ok(())
}
