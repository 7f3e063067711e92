//! A tiny GPT-2 with random weights, for tests that take many steps.

use std::fs;

use anyhow::Result;
use ebbtide::Stream;
use gpt2::{Checkpoint, Files, Model};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tokenizers::Tokenizer;
use tokenizers::models::wordlevel::WordLevel;

pub(crate) const VOCABULARY: usize = 101;
/// The position whose embedding is not a number, so that a request fails when it gets that far.
pub(crate) const DAMAGED_POSITION: usize = 70;
const CONTEXT: usize = 90;
const LAYERS: usize = 2;
const WIDTH: usize = 24;
/// This is no multiple of 8, so the CPU's product takes both of its paths.
const HIDDEN: usize = 44;

fn shapes() -> Vec<(String, Vec<usize>)> {
    let mut layers = vec![("ln_f".to_owned(), vec![WIDTH])];
    for layer in 0..LAYERS {
        let parts = [
            ("ln_1", vec![WIDTH]),
            ("attn.c_attn", vec![WIDTH, 3 * WIDTH]),
            ("attn.c_proj", vec![WIDTH, WIDTH]),
            ("ln_2", vec![WIDTH]),
            ("mlp.c_fc", vec![WIDTH, HIDDEN]),
            ("mlp.c_proj", vec![HIDDEN, WIDTH]),
        ];
        layers.extend(parts.map(|(part, shape)| (format!("h.{layer}.{part}"), shape)));
    }
    let mut shapes = vec![
        ("wte.weight".to_owned(), vec![VOCABULARY, WIDTH]),
        ("wpe.weight".to_owned(), vec![CONTEXT, WIDTH]),
    ];
    for (name, shape) in layers {
        shapes.push((format!("{name}.bias"), vec![shape[shape.len() - 1]]));
        shapes.push((format!("{name}.weight"), shape));
    }
    shapes
}

fn weights() -> Result<Vec<u8>> {
    let mut state = 1u32;
    let mut random = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        state as f32 / u32::MAX as f32 - 0.5
    };
    let mut tensors = Vec::new();
    for (name, shape) in shapes() {
        let mut numbers: Vec<f32> = (0..shape.iter().product()).map(|_: usize| random()).collect();
        if name == "wpe.weight" {
            numbers[DAMAGED_POSITION * WIDTH] = f32::NAN;
        }
        let bytes: Vec<u8> = numbers.into_iter().flat_map(f32::to_le_bytes).collect();
        tensors.push((name, shape, bytes));
    }
    let views = tensors.iter().map(|(name, shape, bytes)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap())
    });
    Ok(safetensors::serialize(views, None)?)
}

pub(crate) fn load(stream: &Stream) -> Result<Model> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    let config = json!({
        "vocab_size": VOCABULARY, "n_positions": CONTEXT, "n_layer": LAYERS, "n_head": 3,
        "n_embd": WIDTH, "n_inner": HIDDEN,
    });
    let words = (0..VOCABULARY as u32).map(|token| (token.to_string(), token)).collect();
    let tokenizer = Tokenizer::new(WordLevel::builder().vocab(words).build().unwrap());
    fs::write(folder.join("config.json"), config.to_string())?;
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string(false).unwrap())?;
    fs::write(folder.join("model.safetensors"), weights()?)?;
    Checkpoint::open(&Files::in_folder(folder)?)?.load(stream)
}
