//! What a stored program keeps of its host callbacks.
//!
//! A function cannot be stored. A callback may have a serializer, though, and the bytes from that
//! are stored with the callback's position and role. Whoever reads the program makes a function
//! from those bytes again.

use std::sync::Arc;

use ebbtide_runtime_core::wire::{self, Reader, Wire, Writer};
use ebbtide_runtime_core::{BoxError, Call, CallbackRole, error};

use crate::{HostArray, HostCallback, Result};

/// A callback whose serializer put bytes into a serialized executable.
#[derive(Clone, Debug)]
pub struct SavedCallback {
    position: usize,
    role: CallbackRole,
    bytes: Arc<Vec<u8>>,
}

impl SavedCallback {
    /// Calls the serializer of each of `callbacks` that has one.
    pub(crate) fn save_all(callbacks: &[HostCallback]) -> Result<Vec<Self>> {
        let mut saved = Vec::new();
        for (position, callback) in callbacks.iter().enumerate() {
            let bytes = callback.serialize().map_err(|cause| {
                error!(CallbackFailed, "the serializer of callback {position} failed: {cause}")
            })?;
            if let Some(bytes) = bytes {
                let role = callback.role().clone();
                saved.push(Self { position, role, bytes: Arc::new(bytes) });
            }
        }
        Ok(saved)
    }

    /// The callback's position among those that the executable was loaded with.
    pub fn position(&self) -> usize {
        self.position
    }

    /// What the callback's serializer returned.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Makes a callback that calls `function`. It has the channels or the id of the callback that
    /// was saved, and serializes to the same bytes.
    pub fn bind(
        &self,
        function: impl Fn(Call) -> Result<Vec<HostArray>, BoxError> + Send + Sync + 'static,
    ) -> HostCallback {
        let bytes = self.bytes.clone();
        HostCallback::new(function)
            .with_role(self.role.clone())
            .with_serializer(move || Ok(wire::copy(&bytes)?))
    }
}

// Hidden because this encoding is only a part of a stored program, and changes with its version.
#[doc(hidden)]
impl Wire for SavedCallback {
    fn write(&self, out: &mut Writer) {
        out.put(&self.position).bytes(&self.bytes);
        match &self.role {
            CallbackRole::SendRecv { sends, recvs } => out.tag(1).put(sends).put(recvs),
            CallbackRole::Output { id, operands } => out.tag(2).put(id).put(operands),
            _ => out.tag(0),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        let position = input.get()?;
        let bytes = wire::copy(input.bytes()?)?;
        let role = match input.tag("kind of callback", 3)? {
            0 => CallbackRole::Indexed,
            1 => CallbackRole::SendRecv { sends: input.get()?, recvs: input.get()? },
            _ => CallbackRole::Output { id: input.get()?, operands: input.get()? },
        };
        Ok(Self { position, role, bytes: Arc::new(bytes) })
    }
}
