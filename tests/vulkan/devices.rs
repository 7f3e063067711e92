//! Streams on a Vulkan device that imitates other devices. Any message from the validation layer
//! fails a test.

use std::sync::{Arc, Mutex};

use ebbtide::{Client, Result, Stream};
use ebbtide_backend_vulkan::{VulkanDriver, VulkanOptions};
use ebbtide_testkit::TIMEOUT;

/// Runs `body` on a stream of a fresh client, whose driver has the options that `configure` sets.
pub(crate) fn on_device(
    configure: impl FnOnce(&mut VulkanOptions),
    body: impl FnOnce(&Stream) -> Result<()>,
) -> Result<()> {
    let messages = Arc::new(Mutex::new(Vec::new()));
    let mut options = VulkanOptions::default();
    // The tests that `cargo xtask bundle` packs may run on a machine without the layer.
    if std::env::var_os("VULKAN_TEST_NO_LAYER").is_none() {
        let messages = messages.clone();
        options.validation = Some(Arc::new(move |it| messages.lock().unwrap().push(it.to_owned())));
    }
    configure(&mut options);
    let stream = Client::builder().driver(VulkanDriver::new(options)?).build()?.stream()?;
    let outcome = body(&stream).and_then(|()| stream.client().close(TIMEOUT));
    let messages = messages.lock().unwrap();
    assert!(messages.is_empty(), "{} messages, from {}", messages.len(), messages[0]);
    outcome
}

/// Like [`on_device`], for the device as it is.
pub(crate) fn on_plain_device(body: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
    on_device(|_| (), body)
}

/// Like [`on_device`], for a device that lacks the feature `name`.
pub(crate) fn on_device_without(
    name: &str,
    body: impl FnOnce(&Stream) -> Result<()>,
) -> Result<()> {
    on_device(|options| options.hidden_features.push(name.to_owned()), body)
}
