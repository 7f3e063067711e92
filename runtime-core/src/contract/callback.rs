//! Functions on the host that an executable calls.

use std::fmt;
use std::sync::Arc;

use crate::contract::{BoxError, HostArray, ValueType};

type Function = dyn Fn(Call) -> Result<Vec<HostArray>, BoxError> + Send + Sync;
type Serializer = dyn Fn() -> Result<Vec<u8>, BoxError> + Send + Sync;

/// One call of a [`HostCallback`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Call {
    /// The replica that makes it.
    pub replica: usize,
    /// The partition that makes it.
    pub partition: usize,
    /// Copies of the operands. An entry is `None` for a token, and for an operand that is missing.
    pub operands: Vec<Option<HostArray>>,
}

/// How an executable finds a [`HostCallback`] among those that it is loaded with.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallbackRole {
    /// The executable names the callback by its position in the list.
    Indexed,
    /// The executable sends the operands, and receives the results, on numbered channels. The
    /// callback runs once all its operands have been sent.
    SendRecv {
        /// The channel and type of each operand.
        sends: Vec<(u16, ValueType)>,
        /// The channel and type of each result.
        recvs: Vec<(u16, ValueType)>,
    },
    /// The executable names the callback by an id, and gets no results from it.
    Output {
        /// The id by which the executable names the callback.
        id: u64,
        /// How many operands it gets.
        operands: usize,
    },
}

/// A function that an executable calls on a runtime thread. It may block and use the runtime. An
/// error or a panic fails that execution. Clones share the function.
#[derive(Clone)]
pub struct HostCallback {
    role: CallbackRole,
    function: Arc<Function>,
    serializer: Option<Arc<Serializer>>,
}

impl HostCallback {
    /// A callback that is found by its position in the list.
    pub fn new(
        function: impl Fn(Call) -> Result<Vec<HostArray>, BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { role: CallbackRole::Indexed, function: Arc::new(function), serializer: None }
    }

    /// A callback that gets what is sent on the channels `sends`, and whose results are received on
    /// `recvs`.
    pub fn send_recv(
        sends: impl IntoIterator<Item = (u16, ValueType)>,
        recvs: impl IntoIterator<Item = (u16, ValueType)>,
        function: impl Fn(Call) -> Result<Vec<HostArray>, BoxError> + Send + Sync + 'static,
    ) -> Self {
        let sends = sends.into_iter().collect();
        let recvs = recvs.into_iter().collect();
        Self::new(function).with_role(CallbackRole::SendRecv { sends, recvs })
    }

    /// A callback that only looks at its `operands`.
    pub fn output(
        id: u64,
        operands: usize,
        function: impl Fn(Call) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self::new(move |call| function(call).map(|()| Vec::new()))
            .with_role(CallbackRole::Output { id, operands })
    }

    /// Changes how an executable finds the callback. The function and the serializer stay the same.
    #[must_use]
    pub fn with_role(self, role: CallbackRole) -> Self {
        Self { role, ..self }
    }

    /// Adds a function that turns the callback into bytes, which a serialized executable then
    /// carries.
    #[must_use]
    pub fn with_serializer(
        self,
        serializer: impl Fn() -> Result<Vec<u8>, BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { serializer: Some(Arc::new(serializer)), ..self }
    }

    /// How an executable finds this callback.
    pub fn role(&self) -> &CallbackRole {
        &self.role
    }

    /// Calls the callback's serializer, if it has one, and returns the bytes.
    pub fn serialize(&self) -> Result<Option<Vec<u8>>, BoxError> {
        self.serializer.as_ref().map(|serializer| serializer()).transpose()
    }

    /// Calls the function, and checks that its results have the `expected` types. Backends use
    /// this.
    pub fn invoke(&self, call: Call, expected: &[ValueType]) -> Result<Vec<HostArray>, BoxError> {
        let results = self.invoke_unchecked(call)?;
        let given = results.len();
        let wanted = expected.len();
        if given != wanted {
            return Err(format!("it returned {given} results, not {wanted}").into());
        }
        for (index, (result, wanted)) in results.iter().zip(expected).enumerate() {
            let given = result.value_type();
            if given != wanted {
                return Err(format!("its result {index} is {given}, not {wanted}").into());
            }
        }
        Ok(results)
    }

    /// Calls the function without checking its results. It is for a callback that wraps this one,
    /// whose own results a backend will check.
    pub fn invoke_unchecked(&self, call: Call) -> Result<Vec<HostArray>, BoxError> {
        (self.function)(call)
    }
}

impl fmt::Debug for HostCallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostCallback").field(&self.role).finish()
    }
}
