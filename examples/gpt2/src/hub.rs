//! Downloads from the Hugging Face hub into the cache that its other clients use.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::tls::{RootCerts, TlsConfig};

const MODEL: &str = "distilbert/distilgpt2";
/// The commit that `reference.json` was made from.
const REVISION: &str = "2290a62682d06624634c1f46a6ad5be0f47f38aa";

const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);
const BODY_TIMEOUT: Duration = Duration::from_secs(2 * 3600);

/// Downloads those of the named files that the cache lacks, and returns the model's folder there.
pub(crate) fn fetch(names: &[&str]) -> Result<PathBuf> {
    let endpoint = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
    let folder = hf_hub::Cache::from_env().model(MODEL.to_owned()).pointer_path(REVISION);
    for name in names.iter().filter(|it| !folder.join(it).exists()) {
        let url = format!("{}/{MODEL}/resolve/{REVISION}/{name}", endpoint.trim_end_matches('/'));
        download(&url, &folder, name).with_context(|| {
            format!("cannot download {url} to {}; try again, or pass --folder", folder.display())
        })?;
    }
    Ok(folder)
}

fn download(url: &str, folder: &Path, name: &str) -> Result<()> {
    fs::create_dir_all(folder)?;
    // The file gets its real name only when it is whole, so an interrupted download is never used.
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    // Installing fails only if a provider is installed already, as it is for the second file.
    #[expect(deprecated, reason = "the other provider is far slower to build")]
    rustls::crypto::ring::default_provider().install_default().ok();
    let request = ureq::get(url)
        .config()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .timeout_connect(Some(ANSWER_TIMEOUT))
        .timeout_recv_response(Some(ANSWER_TIMEOUT))
        .timeout_recv_body(Some(BODY_TIMEOUT));
    let body = request.build().call()?.into_body();

    let style = ProgressStyle::with_template("{msg:17} {wide_bar} {bytes}/{total_bytes} {eta}")?;
    let bar = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar.with_style(style).with_message(name.to_owned());
    io::copy(&mut bar.wrap_read(body.into_reader()), &mut file)?;
    bar.finish_and_clear();
    file.as_file().sync_all()?;
    file.persist(folder.join(name))?;
    Ok(())
}
