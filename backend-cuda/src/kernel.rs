//! A kernel for every device, and the shape of its launches.

use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, OnceLock};

use ebbtide_runtime_core::driver::Arg;
use ebbtide_runtime_core::kernel::{Grid, Signature};
use ebbtide_runtime_core::{Result, Scalar, ensure, error};
use smallvec::SmallVec;

use crate::adapter::Adapter;
use crate::api::{KernelNode, Reflection};
use crate::binary::{Binary, Image};
use crate::device::Device;
use crate::machine::Machine;
use crate::memory::{CudaSlab, address};
use crate::module::{Function, Module};
use crate::target;

/// The threads of a block in a launch by size.
const BLOCK_THREADS: u32 = 256;
const WARP_THREADS: u64 = 32;

/// A kernel of a [`CudaDriver`](crate::CudaDriver).
pub struct CudaKernel {
    binary: Binary,
    reflection: Option<Reflection>,
    /// By device.
    functions: Vec<OnceLock<Function>>,
}

/// The shape of a launch.
pub(crate) struct Geometry {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    /// The value of a first parameter of type `ebbtide::items`.
    pub(crate) items: Option<u64>,
}

impl CudaKernel {
    pub(crate) fn new(binary: Binary, Machine { api, gpus }: &Machine) -> Result<Self> {
        let nvrtc = binary.nvrtc.unwrap_or_default();
        ensure!(
            nvrtc <= api.version / 1000,
            Unsupported,
            "`{}` was compiled by NVRTC {nvrtc}, and the driver is for {}; upgrade the driver, or \
             compile it with an earlier NVRTC",
            binary.signature.name,
            api.name()
        );
        let functions = gpus.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { binary, reflection: api.reflection, functions })
    }

    /// Loads it on `device`, the first time.
    #[inline]
    pub(crate) fn function(&self, device: &Arc<Device>) -> Result<&Function> {
        if let Some(function) = self.functions[device.id].get() {
            return Ok(function);
        }
        let function = self.load(device)?;
        Ok(self.functions[device.id].get_or_init(|| function))
    }

    #[cold]
    fn load(&self, device: &Arc<Device>) -> Result<Function> {
        let Binary { signature, nvrtc, images, .. } = &self.binary;
        let Adapter { name, capability, .. } = &device.adapter;
        let Image { symbol, code, .. } = self.binary.image(*capability).ok_or_else(|| {
            error!(
                InvalidArgument,
                "`{}` was compiled for {}, and cannot run on {name}; compile it for sm_{capability}",
                signature.name,
                target::name(images.iter().filter_map(|image| image.capability))
            )
        })?;
        // SAFETY: the code is NVRTC's, or has been checked.
        let function = unsafe { Module::load(device, code) }?.function(symbol)?;
        // Unless NVRTC told the parameters, the user may have.
        if nvrtc.is_none()
            && let Some(reflection) = &self.reflection
        {
            let given: Vec<_> = signature.params.iter().map(|param| param.size()).collect();
            let real = function.param_sizes(reflection)?;
            ensure!(
                given == real,
                InvalidArgument,
                "`{symbol}` has parameters of {real:?} bytes, not {given:?}"
            );
        }
        Ok(function)
    }

    /// Gives `take` a launch, whose pointers are valid for that call.
    #[inline]
    pub(crate) fn with_launch(
        &self,
        device: &Arc<Device>,
        grid: Grid,
        args: &[Arg<CudaSlab>],
        take: impl FnOnce(&KernelNode) -> Result<()>,
    ) -> Result<()> {
        let function = self.function(device)?;
        let Geometry { grid, block, shared_bytes, items } =
            self.geometry(&device.adapter, function, grid)?;
        let mut values = SmallVec::<[Scalar; 17]>::new();
        values.extend(items.map(Scalar::new));
        for arg in args {
            values.push(match arg {
                Arg::Array(region, _) => Scalar::new(address(region)),
                Arg::Scalar(value) => *value,
            });
        }
        let mut params: SmallVec<[*mut c_void; 17]> =
            values.iter().map(|value| value.bytes().as_ptr().cast_mut().cast()).collect();
        let function = function.raw.0;
        let params = params.as_mut_ptr();
        take(&KernelNode { function, grid, block, shared_bytes, params, unused: [0; 3] })
    }

    #[inline]
    pub(crate) fn geometry(
        &self,
        adapter: &Adapter,
        function: &Function,
        grid: Grid,
    ) -> Result<Geometry> {
        let Binary { signature: Signature { name, .. }, takes_items, .. } = &self.binary;
        let (grid, block, shared_bytes, items) = match grid {
            Grid::Items(items) => {
                let threads = items
                    .min(BLOCK_THREADS.into())
                    .next_multiple_of(WARP_THREADS)
                    .min(function.max_threads.into());
                let blocks = items.div_ceil(threads);
                let most = adapter.max_grid[0].into();
                // With `ebbtide::items`, each thread takes as many items as it has to.
                ensure!(
                    blocks <= most || *takes_items,
                    LimitExceeded,
                    "{items} items of `{name}` need {blocks} blocks; the limit is {most}"
                );
                ([blocks.min(most) as u32, 1, 1], [threads as u32, 1, 1], 0, items)
            }
            Grid::Blocks { grid, block, shared_bytes } => {
                check_blocks(name, adapter, function, grid, block, shared_bytes)?;
                (grid, block, shared_bytes, u64::from(grid[0]) * u64::from(block[0]))
            }
            _ => {
                return Err(error!(
                    InvalidArgument,
                    "`{name}` needs a size, or a grid and a block"
                ));
            }
        };
        Ok(Geometry { grid, block, shared_bytes, items: takes_items.then_some(items) })
    }
}

#[inline]
fn check_blocks(
    name: &str,
    Adapter { max_grid, max_block, .. }: &Adapter,
    Function { max_threads, max_shared_bytes, .. }: &Function,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
) -> Result<()> {
    let within = |sizes: [u32; 3], limits: &[u32; 3]| {
        sizes.iter().zip(limits).all(|(size, most)| size <= most)
    };
    ensure!(
        !block.contains(&0),
        InvalidArgument,
        "a block of {block:?} for `{name}` has no thread"
    );
    ensure!(
        within(grid, max_grid),
        LimitExceeded,
        "a grid of {grid:?} for `{name}`; the limit is {max_grid:?}"
    );
    ensure!(
        within(block, max_block)
            && block.iter().map(|&it| u64::from(it)).product::<u64>() <= u64::from(*max_threads),
        LimitExceeded,
        "a block of {block:?} for `{name}`; the limit is {max_block:?}, and {max_threads} threads"
    );
    ensure!(
        shared_bytes <= *max_shared_bytes,
        LimitExceeded,
        "{shared_bytes} bytes of dynamic shared memory for `{name}`; the limit is {max_shared_bytes}"
    );
    Ok(())
}

impl fmt::Debug for CudaKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CudaKernel").field(&self.binary.signature).finish()
    }
}
