//! Reads the weights from a safetensors file, checks their shapes against the settings, and uploads
//! them to a device.

use anyhow::{Context, Result, ensure};
use ebbtide::{Array, DType, Stream};
use safetensors::{Dtype, SafeTensors};

use crate::config::Config;

/// The most bytes in a part of the embedding. Vulkan may bind as little as 128 MiB, and an array
/// is spilled whole, so the parts are about as large as the other matrices.
const PART_BYTES: usize = 8 << 20;

/// The weight and bias of a linear or normalising layer. A linear layer's weight has a row for each
/// output.
pub(crate) struct Affine {
    pub(crate) weight: Array,
    pub(crate) bias: Array,
}

pub(crate) struct Block {
    pub(crate) attention_norm: Affine,
    /// One layer whose outputs are the queries, then the keys, then the values.
    pub(crate) attention_in: Affine,
    pub(crate) attention_out: Affine,
    pub(crate) mlp_norm: Affine,
    pub(crate) mlp_in: Affine,
    pub(crate) mlp_out: Affine,
}

pub(crate) struct Weights {
    /// The token embedding, which has a row for each token. It is split into parts, each of which
    /// has `part_rows` rows, except perhaps the last.
    pub(crate) embedding: Vec<Array>,
    pub(crate) part_rows: usize,
    pub(crate) positions: Array,
    pub(crate) blocks: Vec<Block>,
    pub(crate) final_norm: Affine,
}

struct Loader<'a> {
    tensors: SafeTensors<'a>,
    /// The prefix of each tensor's name. It is empty if the model was saved without its output
    /// layer.
    prefix: &'static str,
    stream: &'a Stream,
}

impl Loader<'_> {
    fn has(&self, name: &str) -> bool {
        self.tensors.tensor(&format!("{}{name}", self.prefix)).is_ok()
    }

    fn bytes(&self, name: &str, shape: &[usize]) -> Result<&[u8]> {
        let name = format!("{}{name}", self.prefix);
        let tensor = self.tensors.tensor(&name).ok().with_context(|| {
            format!("it has no `{name}`, which config.json calls for; take both from one model")
        })?;
        let dtype = tensor.dtype();
        let found = tensor.shape();
        ensure!(dtype == Dtype::F32, "`{name}` is of {dtype}; save the model in float32");
        ensure!(
            found == shape,
            "`{name}` has shape {found:?}, but config.json calls for {shape:?}; \
             take both from one model"
        );
        Ok(tensor.data())
    }

    fn array(&self, name: &str, shape: &[usize]) -> Result<Array> {
        Ok(self.stream.put_bytes(self.bytes(name, shape)?, DType::F32, shape)?)
    }

    fn norm(&self, name: &str, width: usize) -> Result<Affine> {
        let weight = self.array(&format!("{name}.weight"), &[width])?;
        Ok(Affine { weight, bias: self.array(&format!("{name}.bias"), &[width])? })
    }

    /// Uploads a linear layer. The file has a row for each input. The matrix is transposed to have
    /// a row for each output, as the embedding has, so that one product kernel serves both.
    fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Affine> {
        let (stored, _) = self.bytes(&format!("{name}.weight"), &[inputs, outputs])?.as_chunks();
        let mut transposed = vec![0.0; stored.len()];
        // Transpose 16 rows at a time, so that the writes fill whole cache lines.
        for (first, rows) in (0..).step_by(16).zip(stored.chunks(16 * outputs)) {
            for (output, to) in transposed.chunks_mut(inputs).enumerate() {
                for (to, row) in to[first..].iter_mut().zip(rows.chunks(outputs)) {
                    *to = f32::from_le_bytes(row[output]);
                }
            }
        }
        let weight = self.stream.put(transposed, [outputs, inputs])?;
        Ok(Affine { weight, bias: self.array(&format!("{name}.bias"), &[outputs])? })
    }

    fn block(&self, layer: usize, &Config { width, hidden, .. }: &Config) -> Result<Block> {
        let name = |part| format!("h.{layer}.{part}");
        Ok(Block {
            attention_norm: self.norm(&name("ln_1"), width)?,
            attention_in: self.linear(&name("attn.c_attn"), width, 3 * width)?,
            attention_out: self.linear(&name("attn.c_proj"), width, width)?,
            mlp_norm: self.norm(&name("ln_2"), width)?,
            mlp_in: self.linear(&name("mlp.c_fc"), width, hidden)?,
            mlp_out: self.linear(&name("mlp.c_proj"), hidden, width)?,
        })
    }
}

impl Weights {
    pub(crate) fn upload(file: &[u8], config: &Config, stream: &Stream) -> Result<Self> {
        let Config { vocabulary, context, layers, width, .. } = *config;
        let tensors = SafeTensors::deserialize(file).with_context(|| {
            format!("its {} bytes are not a whole safetensors file; get it again", file.len())
        })?;
        let prefix = if tensors.tensor("wte.weight").is_ok() { "" } else { "transformer." };
        let loader = Loader { tensors, prefix, stream };
        ensure!(
            !loader.has(&format!("h.{layers}.ln_1.weight")),
            "it has more layers than the {layers} of config.json; take both from one model"
        );

        let row_bytes = width * size_of::<f32>();
        // A multiple of 64, so that Vulkan can bind each part's share of the logits where it lies.
        let part_rows = PART_BYTES / row_bytes / 64 * 64;
        let parts = loader.bytes("wte.weight", &[vocabulary, width])?.chunks(part_rows * row_bytes);
        let put = |part: &[u8]| stream.put_bytes(part, DType::F32, [part.len() / row_bytes, width]);
        Ok(Self {
            embedding: parts.map(put).collect::<ebbtide::Result<_>>()?,
            part_rows,
            positions: loader.array("wpe.weight", &[context, width])?,
            blocks: (0..layers).map(|it| loader.block(it, config)).collect::<Result<_>>()?,
            final_norm: loader.norm("ln_f", width)?,
        })
    }

    pub(crate) fn size_in_bytes(&self) -> usize {
        let layers = self.blocks.iter().flat_map(|it| {
            let Block { attention_norm, attention_in, attention_out, mlp_norm, mlp_in, mlp_out } =
                it;
            [attention_norm, attention_in, attention_out, mlp_norm, mlp_in, mlp_out]
        });
        let affine = layers.chain([&self.final_norm]).flat_map(|it| [&it.weight, &it.bias]);
        affine.chain(&self.embedding).chain([&self.positions]).map(Array::size_in_bytes).sum()
    }
}
