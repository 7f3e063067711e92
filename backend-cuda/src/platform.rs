//! The [`CudaDriver`] type, which owns the GPUs and their compiler.
//!
//! Its `Driver` implementation is in `driver`. The two are apart because queues and graphs have to
//! name this type, while the implementation has to name theirs.

use std::fmt;
use std::sync::Arc;

use ebbtide_runtime_core::Result;

use crate::compiler::CudaCompiler;
use crate::device::Device;
use crate::machine::Machine;
use crate::options::CudaOptions;
use crate::target;

/// Every CUDA device of the machine. Each gets its context when it is first used.
pub struct CudaDriver {
    pub(crate) machine: Arc<Machine>,
    pub(crate) compiler: Arc<CudaCompiler>,
}

impl CudaDriver {
    /// Loads CUDA. Fails as unavailable if there is no driver or no GPU.
    pub fn new(options: CudaOptions) -> Result<Self> {
        let machine = Arc::new(Machine::new()?);
        let capabilities = machine.gpus.iter().map(|gpu| gpu.adapter.capability).collect();
        let compiler = CudaCompiler::new(target::distinct(capabilities), options, Some(&machine));
        Ok(Self { machine, compiler: Arc::new(compiler) })
    }

    /// The GPU numbered `id`, which gets its context at the first call.
    #[inline]
    pub(crate) fn device(&self, id: usize) -> Result<&Arc<Device>> {
        self.machine.device(id)
    }
}

impl fmt::Debug for CudaDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.machine.gpus.iter().map(|gpu| &gpu.adapter.name)).finish()
    }
}
