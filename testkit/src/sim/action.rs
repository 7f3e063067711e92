//! What the simulator's commands do to memory.

use ebbtide_backend_cpu::HostSlab;
use ebbtide_runtime_core::driver::{Arg, Command, Region, SharedKernel};
use ebbtide_runtime_core::kernel::Grid;
use ebbtide_runtime_core::{Result, Scalar};

use super::SimDriver;
use super::world::{SimSlab, on_host};

#[derive(Clone)]
pub(super) enum Action {
    Fill(Region<HostSlab>, Scalar),
    Copy(Region<HostSlab>, Region<HostSlab>),
    Launch(SharedKernel<SimDriver>, usize, Vec<Arg<HostSlab>>),
}

impl Action {
    pub(super) fn of(command: Command<'_, SimDriver>) -> Vec<Self> {
        match command {
            Command::Barrier => Vec::new(),
            Command::Fill { dst, value } => vec![Self::Fill(on_host(dst), value)],
            Command::Copy { src, dst } => vec![Self::Copy(on_host(src), on_host(dst))],
            Command::Launch { kernel, grid, args } => {
                let Grid::Items(items) = grid else { unreachable!("`check_launch` refuses it") };
                let convert = |arg: &Arg<SimSlab>| match *arg {
                    Arg::Array(region, access) => Arg::Array(on_host(region), access),
                    Arg::Scalar(value) => Arg::Scalar(value),
                };
                vec![Self::Launch(
                    kernel.clone(),
                    items as usize,
                    args.iter().map(convert).collect(),
                )]
            }
            Command::Replay { sequence, bindings } => {
                sequence.steps().iter().flat_map(|step| step.bind(bindings, Self::of)).collect()
            }
            unknown => panic!("{}", unknown.unsupported()),
        }
    }

    /// # Safety
    /// Its regions are valid, and nothing else makes a conflicting access.
    pub(super) unsafe fn perform(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Fill(dst, value) => dst.fill(*value),
                Self::Copy(src, dst) => src.start().copy_to(dst.start(), dst.len as usize),
                Self::Launch(kernel, items, args) => kernel.1.run(0..*items, *items, args)?,
            }
        }
        Ok(())
    }
}
