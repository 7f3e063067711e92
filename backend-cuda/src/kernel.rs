//! A kernel that can be launched on any of the GPUs, and the shape of its launches.
//!
//! A [`CudaKernel`] holds a [`Binary`], and loads it into a GPU's context when it is first needed
//! there. For each launch it works out the grid and the block, checks them against the GPU's
//! limits, and lays the arguments out as CUDA takes them.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};
use std::{fmt, ptr};

use ebbtide_runtime_core::contract::by_value::JoinedArgs;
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

/// The most threads of a block in a launch by size, where the user gives only a number of items.
const BLOCK_THREADS: u32 = 256;
/// A GPU runs threads in groups of this many, so a smaller launch is rounded up to a multiple.
const WARP_THREADS: u64 = 32;

/// A kernel of a [`CudaDriver`](crate::CudaDriver).
pub struct CudaKernel {
    binary: Binary,
    reflection: Option<Reflection>,
    /// The loaded kernel on each device, indexed by the device's id.
    functions: Vec<OnceLock<Function>>,
}

/// The shape of a launch.
pub(crate) struct Geometry {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    /// The dynamic shared memory of each block.
    pub(crate) shared_bytes: u32,
    /// The value to pass for the first parameter, if the kernel takes `ebbtide::items`.
    pub(crate) items: Option<u64>,
}

impl CudaKernel {
    pub(crate) fn name(&self) -> &str {
        &self.binary.signature.name
    }

    /// Wraps `binary` without loading it. Fails if it comes from an NVRTC that is newer than the
    /// driver.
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

    /// The kernel on `device`. The first call loads it there.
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
        // SAFETY: a binary's code comes from NVRTC or from `image`, so it is a whole cubin or
        // terminated PTX.
        let function = unsafe { Module::load(device, code) }?.function(symbol)?;
        // The signature of PTX or of a cubin may come from the user, so compare it with what the
        // driver sees, where the driver can tell.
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

    /// Lays out a launch of this kernel and calls `take` with it. The launch's pointers are valid
    /// only during that call.
    #[inline]
    pub(crate) fn with_launch(
        &self,
        device: &Arc<Device>,
        grid: Grid,
        args: &[Arg<CudaSlab>],
        take: impl FnOnce(&KernelNode) -> Result<()>,
    ) -> Result<()> {
        let function = self.function(device)?;
        let geometry = self.geometry(&device.adapter, function, grid)?;
        if args.len() != self.binary.signature.params.len() {
            return self.with_structs_joined(function, geometry, args, take);
        }
        let Geometry { grid, block, shared_bytes, items } = geometry;
        // Up to 16 arguments and the launch's size fit without a heap allocation.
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

    /// The rest of [`with_launch`](Self::with_launch), where a struct has come in several pieces.
    #[inline(never)]
    fn with_structs_joined(
        &self,
        function: &Function,
        Geometry { grid, block, shared_bytes, mut items }: Geometry,
        args: &[Arg<CudaSlab>],
        take: impl FnOnce(&KernelNode) -> Result<()>,
    ) -> Result<()> {
        let joined = JoinedArgs::new(&self.binary.signature.params, args, address);
        let items = items.as_mut().map(|items| ptr::from_mut(items).cast());
        let mut params: SmallVec<[*mut c_void; 17]> =
            items.into_iter().chain(joined.addresses()).collect();
        let function = function.raw.0;
        let params = params.as_mut_ptr();
        take(&KernelNode { function, grid, block, shared_bytes, params, unused: [0; 3] })
    }

    /// Works out the shape of a launch over `grid`, and refuses one that passes a limit of the GPU
    /// or of the kernel.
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
                // A kernel with `ebbtide::items` loops over its items, so it can do with fewer
                // blocks.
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

/// Checks the grid, the block and the shared memory that the user has chosen for the kernel `name`.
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
