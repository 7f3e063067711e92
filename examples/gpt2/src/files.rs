//! Finds a model's files, and reads them with a limit on their size.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ebbtide::Bytes;

use crate::hub;

const NAMES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

/// The paths of a model's files.
pub struct Files {
    pub config: PathBuf,
    pub tokenizer: PathBuf,
    pub weights: PathBuf,
}

impl Files {
    /// The files in `folder`, under their usual names.
    pub fn in_folder(folder: &Path) -> Result<Self> {
        let shown = folder.display();
        let names = NAMES.join(", ");
        ensure!(folder.is_dir(), "{shown} is not a folder; name the one that holds {names}");
        let [config, tokenizer, weights] = NAMES.map(|name| folder.join(name));
        Ok(Self { config, tokenizer, weights })
    }

    /// The files of distilbert/distilgpt2. They are downloaded unless the Hugging Face hub's cache
    /// has them.
    pub fn from_hub() -> Result<Self> {
        Self::in_folder(&hub::fetch(&NAMES)?)
    }
}

/// Hands the file's bytes to `parse`, and names the file in any error.
pub(crate) fn read<T>(
    path: &Path,
    limit: u64,
    parse: impl FnOnce(&[u8]) -> Result<T>,
) -> Result<T> {
    let attempt = || {
        let metadata = fs::metadata(path)?;
        ensure!(metadata.is_file(), "it is not a regular file");
        let size = Bytes(metadata.len());
        let most = Bytes(limit);
        ensure!(metadata.len() <= limit, "it has {size}, and the limit is {most}");
        let bytes = fs::read(path)?;
        ensure!(
            !bytes.starts_with(b"version https://git-lfs"),
            "it is only a Git LFS pointer; run `git lfs pull` in its folder"
        );
        parse(&bytes)
    };
    attempt().with_context(|| format!("cannot load {}", path.display()))
}

/// Like [`read`], for a text file in UTF-8, or in UTF-16 with a byte order mark.
pub(crate) fn read_text<T>(
    path: &Path,
    limit: u64,
    parse: impl FnOnce(&str) -> Result<T>,
) -> Result<T> {
    read(path, limit, |bytes| {
        let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
        ensure!(!malformed, "it is not valid {}; save it as UTF-8", encoding.name());
        parse(&text)
    })
}
