//! What the simulator's commands do to memory. A [`Command`] only borrows its arguments, so at
//! submission it is turned into [`Action`]s, which can be kept until the command runs.

use ebbtide_backend_cpu::HostSlab;
use ebbtide_runtime_core::driver::{Arg, Command, Region, SharedKernel};
use ebbtide_runtime_core::kernel::Grid;
use ebbtide_runtime_core::{Result, Scalar};

use super::SimDriver;
use super::world::{SimSlab, on_host};

/// One operation on the host memory behind the simulator's slabs.
#[derive(Clone)]
pub(super) enum Action {
    Fill(Region<HostSlab>, Scalar),
    /// The source, and then the destination.
    Copy(Region<HostSlab>, Region<HostSlab>),
    /// The kernel, its number of items, and its arguments.
    Launch(SharedKernel<SimDriver>, usize, Vec<Arg<HostSlab>>),
}

impl Action {
    /// Returns the actions that `command` consists of, in order.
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

    /// Carries out the action on this thread.
    ///
    /// # Safety
    /// The action's regions must be valid, and nothing else may make a conflicting access to them
    /// until this returns.
    pub(super) unsafe fn perform(&self) -> Result<()> {
        // SAFETY: the caller promises that the regions are valid and free of conflicting accesses.
        // By the driver contract, a copy's regions have one length and a launch's arguments match
        // its kernel.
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
