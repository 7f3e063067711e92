//! x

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
