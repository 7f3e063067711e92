//! The Vulkan loader and instance, and the passing on of the validation layer's messages.
//!
//! Note [One instance]: NVIDIA's driver can crash when two threads create instances at once, and
//! goes wrong after a process has created and destroyed about ten. So all drivers share one
//! instance, which is never destroyed. There are three exceptions.
//!
//! - An instance with no usable device is destroyed again. A program that falls back to the CPU is
//!   then not left with a Vulkan driver's threads.
//! - A forked child makes its own, because the threads behind its parent's are gone.
//! - A driver that is validated gets a second instance, for itself. The layer belongs to an
//!   instance, and its messages do not say which device they are about.

use std::ffi::{CStr, c_void};
use std::sync::{Arc, LazyLock, OnceLock};

use ash::{Entry, ext, khr, vk};
use ebbtide_runtime_core::process::{Uninherited, keeping_float_mode};
use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{Result, error};

use crate::creation::CreationLock;
use crate::error::failed;

/// The user's function that receives the validation layer's messages.
pub(crate) type Listener = Arc<dyn Fn(&str) + Send + Sync>;

const ADVICE: &str = "install your GPU's Vulkan driver, or Mesa's lavapipe to run on the CPU";

/// The instance that all drivers share. It is touched only under the [`CreationLock`], so a forked
/// child that gets that lock never finds this mutex held.
static SHARED: LazyLock<Mutex<Option<Uninherited<Arc<Instance>>>>> =
    LazyLock::new(|| Mutex::new(Rank::Leaf, None));

/// Where Homebrew and the Vulkan SDK install the loader on macOS, which may not search there.
const OTHER_LOADERS: &[&str] = if cfg!(target_os = "macos") {
    &["/opt/homebrew/lib/libvulkan.1.dylib", "/usr/local/lib/libvulkan.1.dylib"]
} else {
    &[]
};

/// Returns the system's Vulkan loader, and loads it on first use. It is never unloaded, because
/// Vulkan drivers leave threads and exit handlers behind that still need their code.
fn loader(_lock: &CreationLock) -> Result<&'static Entry> {
    static LOADER: OnceLock<Result<Entry>> = OnceLock::new();
    // SAFETY: the system's loader is trusted to be sound to load, and the static keeps it loaded
    // for as long as its functions may be called.
    let load = || unsafe {
        let elsewhere = || OTHER_LOADERS.iter().find_map(|path| Entry::load_from(path).ok());
        keeping_float_mode(|| Entry::load().or_else(|cause| elsewhere().ok_or(cause)))
    };
    let explain = |cause| error!(Unavailable, "there is no Vulkan loader ({cause}); {ADVICE}");
    LOADER.get_or_init(|| load().map_err(explain)).as_ref().map_err(Clone::clone)
}

/// Whether the loader, or a driver or an implicit layer, has the instance extension `name`.
fn has_extension(entry: &Entry, name: &CStr) -> bool {
    // SAFETY: this query has no preconditions.
    let list = || unsafe { entry.enumerate_instance_extension_properties(None) };
    // The loader loads every driver to answer it.
    let offered = keeping_float_mode(list).unwrap_or_default();
    offered.iter().any(|it| it.extension_name_as_c_str() == Ok(name))
}

/// The error for a machine that has a loader but no usable device.
pub(crate) fn no_device(why: &str) -> ebbtide_runtime_core::Error {
    error!(Unavailable, "there is no usable Vulkan device ({why}); {ADVICE}")
}

/// A `VkInstance`, which is destroyed when this is dropped. That takes the [`CreationLock`].
pub(crate) struct Instance {
    pub(crate) raw: ash::Instance,
    pub(crate) entry: &'static Entry,
    /// The subscription to the validation layer's messages, if the layer is on.
    messenger: Option<(ext::debug_utils::Instance, vk::DebugUtilsMessengerEXT)>,
    /// Keeps the listener alive, since the layer has its address.
    listener: Option<Arc<Listener>>,
}

/// The callback that the validation layer calls with each message.
///
/// # Safety
/// `data` must be valid during the call, and `listener` must point to a live [`Listener`].
unsafe extern "system" fn forward_message(
    _severity: vk::DebugUtilsMessageSeverityFlagsEXT,
    _kinds: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    listener: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes data that is valid during the call.
    let data = unsafe { &*data };
    // SAFETY: this is the address that `Instance::subscribe` registered. The instance keeps the
    // listener until the messenger has been destroyed.
    let listener = unsafe { &*listener.cast::<Listener>() };
    // SAFETY: each of the two strings is null, or valid during the call.
    let parts = unsafe { [data.message_id_name_as_c_str(), data.message_as_c_str()] };
    listener(&parts.map(|part| part.unwrap_or_default().to_string_lossy()).join(": "));
    vk::FALSE
}

impl Instance {
    /// Returns the process's instance, with what `list_devices` has found in it. A new instance is
    /// kept only if that succeeds. See Note [One instance].
    pub(crate) fn shared<T>(
        list_devices: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<(Arc<Self>, T)> {
        // This is declared before the lock, so that on an error it is dropped after the lock.
        let instance;
        let lock = CreationLock::take()?;
        let existing = SHARED.lock().as_ref().and_then(|it| it.get().ok().cloned());
        instance = match existing {
            Some(existing) => existing,
            None => Arc::new(Self::create(&lock, None)?),
        };
        let devices = list_devices(&instance)?;
        // What this replaces is the same instance, or a parent process's, which is leaked.
        *SHARED.lock() = Some(Uninherited::new(instance.clone()));
        Ok((instance, devices))
    }

    /// Returns a new instance, with what `list_devices` has found in it. It has the validation
    /// layer on, including that layer's synchronization checks, and reports to `listener`.
    pub(crate) fn validated<T>(
        listener: &Listener,
        list_devices: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<(Arc<Self>, T)> {
        // This is declared before the lock, so that on an error it is dropped after the lock.
        let mut instance;
        let lock = CreationLock::take()?;
        instance = Self::create(&lock, Some(listener.clone()))?;
        instance.subscribe(loader(&lock)?)?;
        let devices = list_devices(&instance)?;
        Ok((Arc::new(instance), devices))
    }

    /// Creates an instance, with the validation layer if there is a `listener`.
    fn create(lock: &CreationLock, listener: Option<Listener>) -> Result<Self> {
        let entry = loader(lock)?;
        let application =
            vk::ApplicationInfo::default().engine_name(c"Ebbtide").api_version(vk::API_VERSION_1_3);
        let layers = [c"VK_LAYER_KHRONOS_validation".as_ptr()];
        let checks = [vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION];
        let mut checks = vk::ValidationFeaturesEXT::default().enabled_validation_features(&checks);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        let mut extensions = Vec::new();
        // Unless it is asked for them, the loader hides drivers that implement only a subset of
        // Vulkan, such as MoltenVK. Older loaders have no such extension, and hide nothing.
        if has_extension(entry, khr::portability_enumeration::NAME) {
            extensions.push(khr::portability_enumeration::NAME.as_ptr());
            info.flags |= vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR;
        }
        if listener.is_some() {
            extensions.push(ext::debug_utils::NAME.as_ptr());
            extensions.push(ext::validation_features::NAME.as_ptr());
            info = info.enabled_layer_names(&layers).push_next(&mut checks);
        }
        let info = info.enabled_extension_names(&extensions);
        // SAFETY: `info` points only to local variables and constants, which outlive the call.
        let created = keeping_float_mode(|| unsafe { entry.create_instance(&info, None) });
        let raw = created.map_err(|result| match result {
            vk::Result::ERROR_LAYER_NOT_PRESENT => {
                error!(Unavailable, "the Vulkan validation layer is not installed")
            }
            _ => no_device(&format!("vkCreateInstance failed with {result:?}")),
        })?;
        Ok(Self { raw, entry, messenger: None, listener: listener.map(Arc::new) })
    }

    /// Has the validation layer send its messages to the instance's listener, if there is one.
    fn subscribe(&mut self, entry: &Entry) -> Result<()> {
        use vk::{
            DebugUtilsMessageSeverityFlagsEXT as Severity, DebugUtilsMessageTypeFlagsEXT as Kind,
        };

        let Some(listener) = &self.listener else { return Ok(()) };
        let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(Severity::WARNING | Severity::ERROR)
            .message_type(Kind::VALIDATION | Kind::PERFORMANCE)
            .pfn_user_callback(Some(forward_message))
            .user_data(Arc::as_ptr(listener).cast_mut().cast());
        let utils = ext::debug_utils::Instance::new(entry, &self.raw);
        // SAFETY: an instance with a listener has the debug extension on, and keeps the listener
        // whose address the callback gets.
        let messenger = unsafe { utils.create_debug_utils_messenger(&info, None) }
            .map_err(failed("vkCreateDebugUtilsMessengerEXT"))?;
        self.messenger = Some((utils, messenger));
        Ok(())
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let Ok(_lock) = CreationLock::take() else { return };
        // SAFETY: every device holds an `Arc` of the instance, so all have been destroyed.
        unsafe {
            if let Some((utils, messenger)) = &self.messenger {
                utils.destroy_debug_utils_messenger(*messenger, None);
            }
            self.raw.destroy_instance(None);
        }
    }
}
