//! A model's `config.json`, checked for what the kernels can run.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

/// The model's sizes. [`Config::parse`] limits them so that every index in the kernels fits in 32
/// bits.
#[derive(Clone, Copy)]
pub(crate) struct Config {
    pub(crate) vocabulary: usize,
    /// The most tokens that the model can attend to.
    pub(crate) context: usize,
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    /// The length of each token's vector. It is a multiple of 4, as is `hidden`, since the GPU
    /// kernels load four numbers at a time.
    pub(crate) width: usize,
    /// The width of the hidden layer in each block's MLP.
    pub(crate) hidden: usize,
    pub(crate) epsilon: f32,
    pub(crate) end_of_text: Option<u32>,
}

/// The fields of `config.json`, with accessors whose errors name the field.
struct Fields(Map<String, Value>);

impl Fields {
    fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let value = self.0.get(name).unwrap_or(&Value::Null);
        Option::deserialize(value).with_context(|| format!("`{name}` is wrong"))
    }

    fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.optional(name)?.with_context(|| format!("it has no `{name}`, which GPT-2's has"))
    }

    fn size(&self, name: &str, most: usize) -> Result<usize> {
        let size = self.required(name)?;
        ensure!((1..=most).contains(&size), "`{name}` is {size}, and must be from 1 to {most}");
        Ok(size)
    }

    /// Refuses a setting that asks for other arithmetic than the kernels do. A setting that is left
    /// out is taken to have GPT-2's value.
    fn check_is_gpt2(&self) -> Result<()> {
        for (name, supported) in [
            ("model_type", json!("gpt2")),
            ("activation_function", json!("gelu_new")),
            ("scale_attn_weights", json!(true)),
            ("scale_attn_by_inverse_layer_idx", json!(false)),
            ("tie_word_embeddings", json!(true)),
        ] {
            let value = self.0.get(name).unwrap_or(&supported);
            ensure!(*value == supported, "`{name}` is {value}, and only {supported} is supported");
        }
        Ok(())
    }
}

impl Config {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let fields = serde_json::from_str(text)
            .map(Fields)
            .context("it is not a whole JSON object; get it again")?;
        fields.check_is_gpt2()?;
        let width = fields.size("n_embd", 1 << 14)?;
        let heads = fields.size("n_head", 256)?;
        let hidden = match fields.optional::<usize>("n_inner")? {
            Some(_) => fields.size("n_inner", 1 << 16)?,
            None => 4 * width,
        };
        ensure!(width % heads == 0, "`n_embd` ({width}) is not a multiple of `n_head` ({heads})");
        ensure!(
            width % 4 == 0 && hidden % 4 == 0,
            "`n_embd` ({width}) and `n_inner` ({hidden}) must be multiples of 4"
        );
        let epsilon: f32 = fields.optional("layer_norm_epsilon")?.unwrap_or(1e-5);
        ensure!(
            epsilon > 0.0 && epsilon < 1.0,
            "`layer_norm_epsilon` is {epsilon}, and must be between 0 and 1"
        );
        Ok(Self {
            vocabulary: fields.size("vocab_size", 1 << 20)?,
            context: fields.size("n_positions", 1 << 16)?,
            layers: fields.size("n_layer", 256)?,
            heads,
            width,
            hidden,
            epsilon,
            end_of_text: fields.optional("eos_token_id")?,
        })
    }

    /// Refuses a generation that is empty or does not fit the model.
    pub(crate) fn check_request(&self, prompt: &[u32], count: usize) -> Result<()> {
        let Self { context, vocabulary, .. } = *self;
        let given = prompt.len();
        ensure!(given > 0, "the prompt is empty; give some text to continue");
        ensure!(count > 0, "0 new tokens were asked for; ask for at least 1");
        ensure!(
            given < context,
            "the prompt has {given} tokens, which leaves no room in the context of {context}; \
             shorten it"
        );
        ensure!(
            count <= context - given,
            "the prompt's {given} tokens and {count} new ones exceed the context of {context}; \
             shorten the prompt, or ask for at most {}",
            context - given
        );
        let highest = prompt.iter().max().map_or(0, |&it| it as usize);
        ensure!(highest < vocabulary, "token {highest} is outside the vocabulary of {vocabulary}");
        Ok(())
    }
}
