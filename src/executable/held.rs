//! The existing arrays that a graph holds: checking them at load, and against a call's arguments.
//!
//! Below the facade, held arrays are further inputs of each execution. So they are ordered, kept
//! alive, moved and marked as failed like any other.

use std::ptr;

use ebbtide_runtime_core::client::Span;
use ebbtide_runtime_core::{ensure, error};

use super::{Executable, LoadedExecutable};
use crate::stream::overlap;
use crate::{Array, Device, HeldArray, Result};

/// Checks that `arrays` has what `executable` holds, for each of `devices` in turn.
pub(super) fn check_held(
    executable: &Executable,
    devices: &[Device],
    arrays: &[Array],
) -> Result<()> {
    let held = executable.held_arrays();
    ensure!(
        arrays.len() == held.len() * devices.len(),
        InvalidArgument,
        "it holds {} arrays on each of {} devices, and is given {}; give them at load time",
        held.len(),
        devices.len(),
        arrays.len()
    );
    for (device, arrays) in devices.iter().zip(arrays.chunks(held.len().max(1))) {
        let mut spans = Vec::new();
        for (index, (wanted, array)) in held.iter().zip(arrays).enumerate() {
            let span = check_array(wanted, array, device);
            spans.push((index, span.map_err(|it| it.within(format_args!("held array {index}")))?));
        }
        spans.retain(|(_, span)| span.len > 0);
        spans.sort_by_key(|(_, span)| (ptr::from_ref(span.buffer).addr(), span.offset));
        // After sorting, the spans that start within a span come straight after it.
        for (position, (index, span)) in spans.iter().enumerate() {
            let within = spans[position + 1..].iter().take_while(|(_, it)| overlap(span, it));
            for (other, _) in within {
                ensure!(
                    !held[*index].writable && !held[*other].writable,
                    InvalidArgument,
                    "held arrays {index} and {other} overlap, and one is written"
                );
            }
        }
    }
    Ok(())
}

fn check_array<'a>(wanted: &HeldArray, array: &'a Array, device: &Device) -> Result<Span<'a>> {
    let HeldArray { value_type, writable, .. } = wanted;
    let matches = value_type.dtype() == array.dtype() && value_type.shape() == array.shape();
    ensure!(matches, InvalidArgument, "expected {value_type}, got {}", array.layout());
    let theirs = array.device();
    let whose = if theirs.client() == device.client() { "" } else { " of another client" };
    ensure!(theirs == device, InvalidArgument, "it is on {theirs}{whose}, and not on {device}");
    ensure!(array.is_writable() || !writable, InvalidArgument, "it aliases read-only host memory");
    ensure!(!array.is_deleted(), InvalidArgument, "it has been deleted");
    array.span()
}

impl LoadedExecutable {
    /// The arrays that the executable holds on the device with this position among its own.
    pub(super) fn held_on(&self, position: usize) -> &[Array] {
        let count = self.held_arrays().len();
        &self.0.held[position * count..][..count]
    }

    /// Checks that no argument is donated from a held array's buffer, or overlaps a held array that
    /// is written.
    pub(super) fn check_against_held(&self, args: &[Span<'_>], held: &[Span<'_>]) -> Result<()> {
        let name = self.name();
        for (index, (span, wanted)) in held.iter().zip(self.held_arrays()).enumerate() {
            let shares_buffer = |&&it: &&usize| ptr::addr_eq(args[it].buffer, span.buffer);
            if let Some(position) = self.donated().iter().find(shares_buffer) {
                return Err(error!(
                    InvalidArgument,
                    "argument {position} of `{name}` is donated, and shares a buffer with held \
                     array {index}; pass a copy"
                ));
            }
            if wanted.writable
                && let Some(position) = args.iter().position(|arg| overlap(arg, span))
            {
                return Err(error!(
                    InvalidArgument,
                    "argument {position} of `{name}` overlaps held array {index}, which is written; \
                     pass a copy"
                ));
            }
        }
        Ok(())
    }
}
