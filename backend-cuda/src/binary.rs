//! A compiled kernel, and its stored format.
//!
//! Serialized executables and the compile cache hold kernels in this format, so every release must
//! go on reading it. Version 1 consists of `MAGIC`, the version, and then the fields of [`Binary`]
//! in order, all in the encoding of [`wire`](ebbtide_runtime_core::wire).

use ebbtide_runtime_core::kernel::{MAX_PARAMS, Signature};
use ebbtide_runtime_core::wire::{Reader, Wire, Writer, malformed};
use ebbtide_runtime_core::{Result, ensure};

use crate::{image, target};

const MAGIC: u64 = u64::from_le_bytes(*b"ebb-cuda");
const VERSION: u64 = 1;
/// The bytes of parameters that every CUDA driver and GPU lets a kernel have.
const MAX_PARAM_BYTES: usize = 4096;

/// One kernel, compiled for one or more architectures.
pub(crate) struct Binary {
    pub(crate) signature: Signature,
    /// Whether the kernel's first parameter is `ebbtide::items`. The backend passes the launch's
    /// size for it, so the signature leaves it out.
    pub(crate) takes_items: bool,
    /// The major version of the NVRTC that compiled the kernel, or none for the user's own PTX or
    /// cubin.
    pub(crate) nvrtc: Option<u32>,
    pub(crate) images: Vec<Image>,
}

/// A kernel's code for one architecture.
pub(crate) struct Image {
    /// The compute capability that the code is for: 90 for `sm_90`. It is none for the user's own
    /// PTX or cubin, since only the driver can tell where that runs.
    pub(crate) capability: Option<u32>,
    /// The kernel's name in the code.
    pub(crate) symbol: String,
    /// A whole cubin, or PTX that ends in a zero byte.
    pub(crate) code: Vec<u8>,
}

impl Binary {
    pub(crate) fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut out = Writer::default();
        out.put(&MAGIC).put(&VERSION).put(&self.signature).put(&self.takes_items);
        out.put(&self.nvrtc).list(&self.images);
        out.finish()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let input = &mut Reader(bytes);
        ensure!(
            input.get::<u64>().is_ok_and(|magic| magic == MAGIC),
            InvalidArgument,
            "this is not a kernel that was compiled for the cuda backend"
        );
        let version: u64 = input.get()?;
        ensure!(
            version == VERSION,
            Unsupported,
            "the compiled kernel has format {version}, and this release reads {VERSION}; \
             upgrade Ebbtide, or compile it again"
        );
        let signature = input.get()?;
        let takes_items = input.get()?;
        let nvrtc = input.get()?;
        let this = Self { signature, takes_items, nvrtc, images: input.get()? };
        input.finish()?;
        if this.images.is_empty() {
            return Err(malformed("the kernel has no code"));
        }
        this.check().map(|()| this)
    }

    /// Refuses a kernel that could never be launched, because it has too many parameters, or ones
    /// that are too large.
    pub(crate) fn check(&self) -> Result<()> {
        let Signature { name, params, .. } = &self.signature;
        let count = params.len();
        ensure!(
            count <= MAX_PARAMS,
            LimitExceeded,
            "`{name}` has {count} parameters; the limit is {MAX_PARAMS}"
        );
        let bytes = params.iter().fold(0, |sum: usize, param| sum.saturating_add(param.size()));
        ensure!(
            bytes <= MAX_PARAM_BYTES,
            LimitExceeded,
            "the parameters of `{name}` have {bytes} bytes; the limit is {MAX_PARAM_BYTES}, so pass \
             a large struct in an array"
        );
        Ok(())
    }

    /// The image for the newest architecture among those that a GPU of `capability` can run.
    pub(crate) fn image(&self, capability: u32) -> Option<&Image> {
        let runs = |it: &&Image| it.capability.is_none_or(|it| target::runs_on(it, capability));
        self.images.iter().filter(runs).max_by_key(|image| image.capability)
    }
}

impl Wire for Image {
    fn write(&self, out: &mut Writer) {
        out.put(&self.capability).put(&self.symbol).bytes(&self.code);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        let capability = input.get()?;
        let symbol = input.get()?;
        Ok(Self {
            capability,
            symbol,
            code: image::from_either(input.bytes()?).map_err(malformed)?,
        })
    }
}
