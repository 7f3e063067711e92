//! The comparison with the transformers library, on the platform in `GPT2_TEST_PLATFORM`.

use std::time::Duration;

use anyhow::Result;
use ebbtide::{Client, ClientBuilder, MemoryStats};
use gpt2::Choice;
use serde::Deserialize;

use crate::{CHECKPOINT, WEIGHTS, client};

/// Logits are about 100 in size, and the order of a sum changes their last digits.
const TOLERANCE: f32 = 0.005;

#[derive(Deserialize)]
pub(crate) struct Case {
    pub(crate) prompt: String,
    pub(crate) count: usize,
    prompt_tokens: Vec<u32>,
    tokens: Vec<u32>,
    logits: Vec<f32>,
    pub(crate) text: String,
}

pub(crate) fn cases() -> [Case; 3] {
    #[derive(Deserialize)]
    struct Reference {
        cases: [Case; 3],
    }
    serde_json::from_str::<Reference>(include_str!("../../reference.json")).unwrap().cases
}

/// Checks every case, and returns the device's statistics after them.
fn compare(builder: ClientBuilder) -> Result<MemoryStats> {
    let client = client(builder)?;
    let stream = client.stream()?;
    let model = CHECKPOINT.load(&stream)?;
    assert_eq!(model.size_in_bytes() as u64, WEIGHTS);
    for case in cases() {
        let prompt = CHECKPOINT.encode(&case.prompt, case.count)?;
        assert_eq!(prompt, case.prompt_tokens);
        let choices: Vec<Choice> = model.generate(&prompt, case.count)?.collect::<Result<_>>()?;
        assert_eq!(choices.iter().map(|it| it.token).collect::<Vec<_>>(), case.tokens);
        for (choice, wanted) in choices.iter().zip(case.logits) {
            assert!((choice.logit - wanted).abs() < TOLERANCE, "{choice:?} against {wanted}");
        }
    }
    drop(model);
    client.collect_garbage()?;
    let stats = stream.device().memory_stats()?;
    assert_eq!((stats.bytes_in_use, stats.bytes_pending), (0, 0));
    client.close(Duration::from_secs(10))?;
    Ok(stats)
}

#[test]
fn tokens_equal_the_reference_and_little_is_reserved_beyond_the_live_bytes() -> Result<()> {
    let stats = compare(Client::builder())?;
    assert!(stats.peak_bytes_in_use > WEIGHTS, "{stats:?}");
    assert!(stats.peak_bytes_reserved * 10 <= stats.peak_bytes_in_use * 11, "{stats:?}");
    Ok(())
}

#[test]
fn tokens_equal_the_reference_when_only_half_the_weights_fit() -> Result<()> {
    let stats = compare(Client::builder().memory_limit(WEIGHTS / 2).spill(true))?;
    assert!(stats.peak_bytes_reserved <= WEIGHTS / 2, "{stats:?}");
    // Every token needs all the weights, but none changes, so each is copied out at most once.
    assert!((WEIGHTS / 2..WEIGHTS * 11 / 10).contains(&stats.bytes_moved_out), "{stats:?}");
    assert!(stats.bytes_moved_in > 0, "{stats:?}");
    assert_eq!(stats.bytes_spilled, 0);
    Ok(())
}
