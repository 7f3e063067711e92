//! The Vulkan loader and instance, and the passing on of the validation layer's messages.
//!
//! The loader is shared by the whole process. Each driver has an instance of its own.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use ash::{Entry, ext, vk};
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::process::keeping_float_mode;
use ebbtide_runtime_core::{Result, error};

use crate::error::failed;

/// The user's function that receives the validation layer's messages.
pub(crate) type Listener = Arc<dyn Fn(&str) + Send + Sync>;

const ADVICE: &str = "install your GPU's Vulkan driver, or Mesa's lavapipe to run on the CPU";

/// Returns the system's Vulkan loader, and loads it on first use. It is never unloaded, because
/// Vulkan drivers leave threads and exit handlers behind that still need their code.
fn loader() -> Result<&'static Entry> {
    static LOADER: OnceLock<Result<Entry>> = OnceLock::new();
    // SAFETY: the system's loader is trusted to be sound to load, and the static keeps it loaded
    // for as long as its functions may be called.
    let load = || keeping_float_mode(|| unsafe { Entry::load() });
    let explain = |cause| error!(Unavailable, "there is no Vulkan loader ({cause}); {ADVICE}");
    LOADER.get_or_init(|| load().map_err(explain)).as_ref().map_err(Clone::clone)
}

/// The error for a machine that has a loader but no usable device.
pub(crate) fn no_device(why: &str) -> ebbtide_runtime_core::Error {
    error!(Unavailable, "there is no usable Vulkan device ({why}); {ADVICE}")
}

/// A `VkInstance`, which is destroyed when this is dropped.
pub(crate) struct Instance {
    pub(crate) raw: ash::Instance,
    /// The subscription to the validation layer's messages, if the layer is on.
    messenger: Option<(ext::debug_utils::Instance, vk::DebugUtilsMessengerEXT)>,
    /// Keeps the listener alive, since the layer has its address.
    _listener: Option<Arc<Listener>>,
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
    // SAFETY: this is the address that `Instance::new` registered. The instance keeps the listener
    // until the messenger has been destroyed.
    let listener = unsafe { &*listener.cast::<Listener>() };
    // SAFETY: each of the two strings is null, or valid during the call.
    let parts = unsafe { [data.message_id_name_as_c_str(), data.message_as_c_str()] };
    listener(&parts.map(|part| part.unwrap_or_default().to_string_lossy()).join(": "));
    vk::FALSE
}

impl Instance {
    /// Creates an instance. Given a `listener`, it turns on the validation layer, including that
    /// layer's synchronization checks.
    pub(crate) fn new(listener: Option<Listener>) -> Result<Arc<Self>> {
        use vk::{
            DebugUtilsMessageSeverityFlagsEXT as Severity, DebugUtilsMessageTypeFlagsEXT as Kind,
        };

        let entry = loader()?;
        let listener = listener.map(Arc::new);
        let application =
            vk::ApplicationInfo::default().engine_name(c"Ebbtide").api_version(vk::API_VERSION_1_2);
        let layers = [c"VK_LAYER_KHRONOS_validation".as_ptr()];
        let extensions = [ext::debug_utils::NAME.as_ptr(), ext::validation_features::NAME.as_ptr()];
        let checks = [vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION];
        let mut checks = vk::ValidationFeaturesEXT::default().enabled_validation_features(&checks);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        if listener.is_some() {
            info = info
                .enabled_layer_names(&layers)
                .enabled_extension_names(&extensions)
                .push_next(&mut checks);
        }
        // SAFETY: `info` points only to local variables and constants, which outlive the call.
        let created = keeping_float_mode(|| unsafe { entry.create_instance(&info, None) });
        let raw = created.map_err(|result| match result {
            vk::Result::ERROR_LAYER_NOT_PRESENT => {
                error!(Unavailable, "the Vulkan validation layer is not installed")
            }
            _ => no_device(&format!("vkCreateInstance failed with {result:?}")),
        })?;
        let mut instance = Self { raw, messenger: None, _listener: listener.clone() };
        if let Some(listener) = &listener {
            let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
                .message_severity(Severity::WARNING | Severity::ERROR)
                .message_type(Kind::VALIDATION | Kind::PERFORMANCE)
                .pfn_user_callback(Some(forward_message))
                .user_data(Arc::as_ptr(listener).cast_mut().cast());
            let utils = ext::debug_utils::Instance::new(entry, &instance.raw);
            // SAFETY: the debug extension was turned on above, and `instance` keeps the listener
            // whose address the callback gets.
            let messenger = unsafe { utils.create_debug_utils_messenger(&info, None) };
            instance.messenger =
                Some((utils, messenger.map_err(failed("vkCreateDebugUtilsMessengerEXT"))?));
        }
        Ok(Arc::new(instance))
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let Ok(_call) = NativeCall::begin() else { return };
        // SAFETY: every device holds an `Arc` of the instance, so all have been destroyed.
        unsafe {
            if let Some((utils, messenger)) = &self.messenger {
                utils.destroy_debug_utils_messenger(*messenger, None);
            }
            self.raw.destroy_instance(None);
        }
    }
}
