//! Running a loaded executable.
//!
//! Backends trust what they are given, so this is the one place where an execution's arguments are
//! checked. A *shard* is one device's share of an execution: a stream, and the arguments for it.
//! [`LoadedExecutable::execute_each`] does the work, for one shard or for
//! several. It is a hot path, so its lists are on the stack while they are short.

use std::borrow::Cow;
use std::ptr;

use ebbtide_program::Payload;
use ebbtide_runtime_core::client::Span;
use ebbtide_runtime_core::executable::{Outputs, Shard, integer_of};
use ebbtide_runtime_core::{ensure, error};
use smallvec::SmallVec;

use super::LoadedExecutable;
use crate::array::Layout;
use crate::launch::name_deleted;
use crate::profile::span;
use crate::{Array, Future, Result, Scalar, ScalarParameter, Stream, Traceback, ValueType};

/// Follows the error for a wrong number of arguments to a module, and gives the usual reasons.
const JAX_ARGUMENTS: &str = ". A module from JAX takes the leaves of its arguments, less the \
    unused ones unless it was jitted with keep_unused=True. Before them it takes a token, which is \
    an empty bool array, for each kind of ordered effect";

/// What an execution makes on one device. The outputs can be used at once: work that reads them is
/// ordered after the execution.
#[derive(Debug)]
#[non_exhaustive]
pub struct Execution {
    /// The outputs, in order.
    pub outputs: Vec<Array>,
    /// Ready when the execution has ended. If it fails, so do all the outputs.
    pub future: Future,
}

fn check_scalar(wanted: &ScalarParameter, scalar: Scalar) -> Result<()> {
    let given = scalar.dtype();
    match wanted {
        ScalarParameter::Integer(range) => {
            let value = integer_of(scalar)
                .ok_or_else(|| error!(InvalidArgument, "expected an integer, got a {given}"))?;
            ensure!(
                i64::try_from(value).is_ok_and(|value| range.contains(&value)),
                InvalidArgument,
                "it is {value}, and must be from {} to {}",
                range.start(),
                range.end()
            );
        }
        ScalarParameter::Typed(dtype) => {
            ensure!(*dtype == given, InvalidArgument, "expected a {dtype}, got a {given}");
        }
        _ => return Err(error!(Unsupported, "this release does not know that kind of scalar")),
    }
    Ok(())
}

impl Stream {
    /// Runs `executable`, which must be loaded on this stream's device, after the last writes of
    /// `args`. Donated arguments read as deleted once this has returned without an error.
    #[track_caller]
    pub fn execute(&self, executable: &LoadedExecutable, args: &[&Array]) -> Result<Execution> {
        self.execute_with(executable, args, &[])
    }

    /// Like [`execute`](Self::execute), for a graph that takes
    /// [scalars](crate::Executable::scalar_parameters).
    #[track_caller]
    pub fn execute_with(
        &self,
        executable: &LoadedExecutable,
        args: &[&Array],
        scalars: &[Scalar],
    ) -> Result<Execution> {
        let mut made = None;
        executable.execute_each([(self, args)], scalars, |execution| made = Some(execution))?;
        Ok(made.expect("there is one shard"))
    }
}

impl LoadedExecutable {
    /// Calls [`Stream::execute`] on the current stream of the executable's first device.
    #[track_caller]
    pub fn execute(&self, args: &[&Array]) -> Result<Execution> {
        self.0.devices[0].current_stream()?.execute(self, args)
    }

    /// Like [`execute`](Self::execute), for a graph that takes
    /// [scalars](crate::Executable::scalar_parameters).
    #[track_caller]
    pub fn execute_with(&self, args: &[&Array], scalars: &[Scalar]) -> Result<Execution> {
        self.0.devices[0].current_stream()?.execute_with(self, args, scalars)
    }

    /// Runs the executable on several of its devices, each with a stream and arguments of its own.
    /// All the shards are checked before any starts.
    #[track_caller]
    pub fn execute_sharded(&self, shards: &[(&Stream, &[&Array])]) -> Result<Vec<Execution>> {
        self.execute_sharded_with(shards, &[])
    }

    /// Like [`execute_sharded`](Self::execute_sharded), for a graph that takes
    /// [scalars](crate::Executable::scalar_parameters). All the shards get the same ones.
    #[track_caller]
    pub fn execute_sharded_with(
        &self,
        shards: &[(&Stream, &[&Array])],
        scalars: &[Scalar],
    ) -> Result<Vec<Execution>> {
        let mut executions = Vec::with_capacity(shards.len());
        self.execute_each(shards, scalars, |execution| executions.push(execution))?;
        Ok(executions)
    }

    /// Runs the executable, and gives `each` the execution of each shard in turn. It is generic over
    /// the list so that the usual one, an array of one shard, is compiled with no loops.
    #[inline(always)]
    #[track_caller]
    fn execute_each<'a>(
        &self,
        shards: impl AsRef<[(&'a Stream, &'a [&'a Array])]>,
        scalars: &[Scalar],
        mut each: impl FnMut(Execution),
    ) -> Result<()> {
        let shards = shards.as_ref();
        if !(scalars.is_empty() && self.scalar_parameters().is_empty()) {
            self.check_scalars(scalars)?;
        }
        // The arguments and held arrays of the first shard, then those of the second, and so on.
        let mut spans = SmallVec::<[Span<'_>; 16]>::new();
        // For each shard, the position of its device among the executable's.
        let mut indices = SmallVec::<[usize; 8]>::new();
        for &(stream, args) in shards {
            let index = self.check_shard(stream, args, &mut spans)?;
            ensure!(
                !indices.contains(&index),
                InvalidArgument,
                "two shards are on {}",
                stream.device()
            );
            indices.push(index);
        }
        let count = self.parameter_shapes().len() + self.held_arrays().len();
        if !self.donated().is_empty() {
            self.check_donations(&spans, count)?;
        }
        let mut checked = SmallVec::<[_; 2]>::new();
        for (position, (&(stream, _), &index)) in shards.iter().zip(&indices).enumerate() {
            let mut shard =
                Shard::new(index, stream.backend()?, &spans[position * count..][..count]);
            shard.scalars = scalars;
            checked.push(shard);
        }

        let _span = span!("execute", executable = self.name());
        let site = Traceback::capture(self.client());
        let issue = self.client().begin_issue();
        let backend = self.0.backend.get()?;
        // SAFETY: `check_shard` has shown that each stream is on one of the executable's devices,
        // and that its arguments are on that device, have the parameters' types, and are writable
        // if donated. The shards' indices differ, and `check_donations` has shown that a donated
        // buffer appears only once. The held arrays were checked at load, and `check_scalars` has
        // passed the scalars.
        let made = site.charge(|| unsafe { backend.execute(&checked) });
        // A recording has to hear of each donated array that is now deleted. That is looked at even
        // after an error, so it comes before the error is returned.
        for (_, args) in shards {
            self.donated().iter().for_each(|&index| args[index].note_deletion());
        }
        let made = made.map_err(|error| {
            let deleted = |(_, args): &(_, &[&Array])| args.iter().position(|it| it.is_deleted());
            let error = name_deleted(error, self.name(), shards.iter().find_map(deleted));
            self.0.devices[0].default_memory().blame(error)
        })?;

        for (Outputs { buffers, future, .. }, (stream, _)) in made.into_iter().zip(shards) {
            let wrap = |((kind, buffer), value_type): (_, &ValueType)| {
                let layout = Layout::whole(value_type.clone());
                let memory = match kind == stream.memory().kind() {
                    true => Cow::Borrowed(stream.memory()),
                    false => Cow::Owned(stream.device().memory(kind)?),
                };
                Array::made_at(site.clone(), &memory, buffer, layout, false)
            };
            let outputs = buffers.into_iter().zip(self.output_shapes()).map(wrap);
            let outputs = outputs.collect::<Result<_>>()?;
            if let Some(issue) = &issue {
                issue.follow(stream, self.name(), None, &future);
            }
            each(Execution { outputs, future });
        }
        Ok(())
    }

    fn check_scalars(&self, scalars: &[Scalar]) -> Result<()> {
        let name = self.name();
        let wanted = self.scalar_parameters().len();
        let given = scalars.len();
        ensure!(wanted == given, InvalidArgument, "`{name}` takes {wanted} scalars, not {given}");
        for (index, (wanted, &scalar)) in self.scalar_parameters().iter().zip(scalars).enumerate() {
            check_scalar(wanted, scalar)
                .map_err(|error| error.within(format_args!("scalar {index} of `{name}`")))?;
        }
        Ok(())
    }

    /// Checks one shard, and adds its arguments and held arrays to `spans`. Returns the position of
    /// the stream's device among the executable's.
    #[inline(always)]
    fn check_shard<'a>(
        &'a self,
        stream: &Stream,
        args: &[&'a Array],
        spans: &mut SmallVec<[Span<'a>; 16]>,
    ) -> Result<usize> {
        let name = self.name();
        let parameters = self.parameter_shapes();
        let device = stream.device();
        let index =
            self.local_devices().iter().position(|ours| ours == device).ok_or_else(|| {
                let whose =
                    if device.client() == self.client() { "" } else { " of another client" };
                error!(InvalidArgument, "`{name}` is not loaded on {device}{whose}")
            })?;
        let wanted = parameters.len();
        let given = args.len();
        ensure!(
            wanted == given,
            InvalidArgument,
            "`{name}` takes {wanted} arguments, not {given}{}",
            if matches!(self.program().payload(), Payload::Module(_)) { JAX_ARGUMENTS } else { "" }
        );
        // The donated positions are in rising order, so one pass over them keeps step with the
        // loop.
        let mut donated = self.donated().iter().peekable();
        for (position, (wanted, array)) in parameters.iter().zip(args).enumerate() {
            let mut check = || {
                let matches = wanted.has_elements_of(&array.layout().value_type);
                ensure!(matches, InvalidArgument, "expected {wanted}, got {}", array.layout());
                match donated.next_if_eq(&&position) {
                    Some(_) => stream.destination(array),
                    None => stream.local(array),
                }
            };
            spans.push(
                check().map_err(|it| it.within(format_args!("argument {position} of `{name}`")))?,
            );
        }
        if !self.0.held.is_empty() {
            let start = spans.len() - given;
            for array in self.held_on(index) {
                spans.push(array.span()?);
            }
            let (args, held) = spans[start..].split_at(given);
            self.check_against_held(args, held)?;
        }
        Ok(index)
    }

    /// Checks that the buffer of a donated argument is in no other argument, of any shard. `spans`
    /// has `count` arrays of each shard in turn.
    fn check_donations(&self, spans: &[Span<'_>], count: usize) -> Result<()> {
        let name = self.name();
        let donated = self.donated();
        // Each argument becomes its buffer's address and its position in its shard. Sorting then
        // puts the arguments that share a buffer side by side.
        let place =
            |(index, span): (usize, &Span<'_>)| (ptr::from_ref(span.buffer).addr(), index % count);
        let mut places: SmallVec<[_; 16]> = spans.iter().enumerate().map(place).collect();
        places.sort_unstable();
        for &[(buffer, first), (other, second)] in places.array_windows() {
            ensure!(
                buffer != other
                    || [first, second].iter().all(|it| donated.binary_search(it).is_err()),
                InvalidArgument,
                "arguments {first} and {second} of `{name}` share a buffer, which is donated; pass \
                 a copy"
            );
        }
        Ok(())
    }
}
