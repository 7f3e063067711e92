//! A model on disk. Its settings and tokenizer are read first, so that a bad prompt is refused
//! before the much larger weights are loaded.

use std::path::PathBuf;

use anyhow::{Context, Error, Result, ensure};
use ebbtide::Stream;
use tokenizers::Tokenizer;

use crate::config::Config;
use crate::files::{Files, read, read_text};
use crate::model::Model;
use crate::weights::Weights;

const MAX_CONFIG_BYTES: u64 = 1 << 20;
const MAX_TOKENIZER_BYTES: u64 = 64 << 20;
const MAX_WEIGHT_BYTES: u64 = 8 << 30;

/// A model whose settings and tokenizer have been read and checked, but not yet its weights.
pub struct Checkpoint {
    config: Config,
    tokenizer: Tokenizer,
    weights: PathBuf,
}

fn parse_tokenizer(text: &str, config: &Config) -> Result<Tokenizer> {
    let parsed = text.parse().map_err(Error::from_boxed);
    let mut tokenizer: Tokenizer = parsed.context("it is not a whole tokenizer; get it again")?;
    // A tokenizer that was saved after training may be set to truncate or pad every text.
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
    let known = tokenizer.get_vocab_size(true);
    let wanted = config.vocabulary;
    // A model's vocabulary may be rounded up, for speed in training.
    ensure!(
        (known..=known.next_multiple_of(128)).contains(&wanted),
        "it has {known} tokens, but config.json has a `vocab_size` of {wanted}; \
         take both from one model"
    );
    Ok(tokenizer)
}

impl Checkpoint {
    /// Reads the settings and the tokenizer, and checks that they belong together.
    pub fn open(files: &Files) -> Result<Self> {
        let config = read_text(&files.config, MAX_CONFIG_BYTES, Config::parse)?;
        let tokenizer =
            read_text(&files.tokenizer, MAX_TOKENIZER_BYTES, |it| parse_tokenizer(it, &config))?;
        Ok(Self { config, tokenizer, weights: files.weights.clone() })
    }

    /// Returns the tokens of a prompt. Fails unless the model's context has room for `count` more.
    pub fn encode(&self, prompt: &str, count: usize) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode_fast(prompt, true).map_err(Error::from_boxed)?;
        self.config.check_request(encoding.get_ids(), count)?;
        Ok(encoding.get_ids().to_vec())
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, true).map_err(Error::from_boxed)
    }

    /// Puts the weights on the stream's device.
    pub fn load(&self, stream: &Stream) -> Result<Model> {
        let weights = read(&self.weights, MAX_WEIGHT_BYTES, |bytes| {
            Weights::upload(bytes, &self.config, stream)
        })?;
        Model::new(stream, self.config, weights)
    }
}
