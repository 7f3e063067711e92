//! The builder: a kernel's constants, indices, scalars and control flow.

use std::cell::{RefCell, RefMut};
use std::fmt;

use ebbtide_runtime_core::kernel::MAX_PARAMS;
use ebbtide_runtime_core::{DType, Error, Result, ensure, error};

use crate::body::Body;
use crate::format::Kind;
use crate::ir::{Expr, Instruction, Space, Type};
use crate::kernel::{Kernel, Launch, Target};
use crate::range::Range;
use crate::value::{Operand, Value};

/// The threads of a GPU's workgroup in a launch by items. Every Vulkan device allows this many.
const ITEM_THREADS: u32 = 128;
const MAX_THREADS: u32 = 1024;
const MAX_LOCAL_BYTES: u64 = 64 << 10;
/// In C they lie on the stack of a thread that has 2 MiB.
const MAX_SHARED_BYTES: u64 = 1 << 20;

/// Builds one [`Kernel`].
///
/// Its methods, and those of [`Value`], never fail. The first mistake, such as adding an integer to
/// a float, is remembered, and [`finish`](Self::finish) reports it.
pub struct Builder {
    target: Target,
    launch: Launch,
    groups: u64,
    threads: u32,
    scalars: RefCell<Vec<DType>>,
    body: RefCell<Body>,
}

impl Builder {
    /// Starts a kernel with no parameters and no code.
    pub fn new(target: Target, launch: Launch) -> Self {
        let (groups, threads) = match launch {
            Launch::Items(items) if target == Target::C => (items, 1),
            Launch::Items(items) => (items.div_ceil(ITEM_THREADS.into()), ITEM_THREADS),
            Launch::Groups { groups, threads } => (groups, threads),
        };
        let body = RefCell::new(Body::new());
        let builder = Self { target, launch, groups, threads, scalars: RefCell::default(), body };
        if let Err(error) = builder.check_launch() {
            builder.fail(error);
        }
        if let Launch::Items(items) = launch
            && !items.is_multiple_of(threads.into())
        {
            // The last workgroup has threads to spare. `finish` closes this block.
            let is_item = builder.item().lt(items);
            builder.push(Instruction::If(is_item.id));
        }
        builder
    }

    fn check_launch(&self) -> Result<()> {
        let Self { target, groups, threads, .. } = *self;
        let most = if target == Target::C { 1 } else { MAX_THREADS };
        ensure!(
            (1..=most).contains(&threads),
            LimitExceeded,
            "a workgroup of {threads} threads; for {target:?} it must have from 1 to {most}"
        );
        let most = match target {
            Target::C => i64::MAX as u64,
            Target::Cuda => i32::MAX as u64,
            Target::SpirV => i32::MAX as u64 / u64::from(threads),
        };
        ensure!(
            groups <= most,
            LimitExceeded,
            "{groups} workgroups of {threads} threads; for {target:?} the limit is {most}"
        );
        Ok(())
    }

    /// The language that the kernel is built for.
    pub fn target(&self) -> Target {
        self.target
    }

    /// The index of this item, or of this thread among those of all workgroups.
    pub fn item(&self) -> Value<'_> {
        self.group() * self.threads + self.thread()
    }

    /// The index of this workgroup.
    pub fn group(&self) -> Value<'_> {
        self.counter(Expr::GroupIndex, self.groups)
    }

    /// The index of this thread in its workgroup.
    pub fn thread(&self) -> Value<'_> {
        self.counter(Expr::ThreadIndex, self.threads.into())
    }

    /// The number of threads in a workgroup.
    pub fn threads(&self) -> u32 {
        self.threads
    }

    /// An index that is zero, and of which the builder knows only that it is below `count`. It
    /// serves to ask how another index [depends on it](Value::stride_along).
    // Hidden because only `ebbtide-lower` needs it, to analyse what a formula reads.
    #[doc(hidden)]
    pub fn unknown_index(&self, count: u64) -> Value<'_> {
        self.counter(Expr::Unknown(self.size()), count)
    }

    pub(crate) fn counter(&self, expr: Expr, count: u64) -> Value<'_> {
        let dtype = self.target.index_dtype();
        let range = Range::new(0, i128::from(count.max(1)) - 1).wrapped(Type::of(dtype));
        let id = self.body().define_in_range(Type::of(dtype), expr, range);
        Value { builder: self, id, dtype }
    }

    /// Declares a scalar parameter: an integer or a float of 32 or 64 bits. A launch passes the
    /// scalars after all the arrays.
    pub fn scalar(&self, dtype: DType) -> Value<'_> {
        if !self.supports(dtype) || dtype.size() < 4 {
            self.fail(error!(Unsupported, "a scalar parameter has 32 or 64 bits, unlike {dtype}"));
        }
        let mut scalars = self.scalars.borrow_mut();
        scalars.push(dtype);
        self.evaluate(dtype, Expr::Scalar(scalars.len() - 1))
    }

    /// The constant of `dtype` that `number` [converts](Value::convert) to.
    pub fn constant<'b>(&'b self, dtype: DType, number: impl Operand<'b>) -> Value<'b> {
        number.into_value(self, dtype).convert(dtype)
    }

    /// Converts a number or a value to the target's [index dtype](Target::index_dtype).
    pub fn index<'b>(&'b self, number: impl Operand<'b>) -> Value<'b> {
        self.constant(self.target.index_dtype(), number)
    }

    /// The constant of `dtype` whose encoding is the low bits of `bits`.
    pub fn constant_bits(&self, dtype: DType, bits: u64) -> Value<'_> {
        self.supports(dtype);
        let kind = Kind::of(dtype);
        let spare = 64 - kind.bits();
        let bits = match kind {
            Kind::Bool => u64::from(bits as u8 != 0),
            Kind::Integer(integer) if integer.is_signed => ((bits << spare) as i64 >> spare) as u64,
            _ => bits << spare >> spare,
        };
        let id = self.body().constant(Type::of(dtype), bits);
        Value { builder: self, id, dtype }
    }

    /// Runs `then` if the bool `condition` is true.
    pub fn when<R>(&self, condition: Value<'_>, then: impl FnOnce() -> R) -> R {
        self.push(Instruction::If(self.expect(condition, DType::Bool, "a condition")));
        let result = then();
        self.push(Instruction::End);
        result
    }

    /// Runs `then` if the bool `condition` is true, and `otherwise` if it is not.
    pub fn branch<A, B>(
        &self,
        condition: Value<'_>,
        then: impl FnOnce() -> A,
        otherwise: impl FnOnce() -> B,
    ) -> (A, B) {
        self.when(condition, || {
            let first = then();
            self.push(Instruction::Else);
            (first, otherwise())
        })
    }

    /// Runs `body` for as long as `condition` gives true. The body may use the values that the
    /// condition has made.
    pub fn repeat_while<'b, R>(
        &'b self,
        condition: impl FnOnce() -> Value<'b>,
        body: impl FnOnce() -> R,
    ) -> R {
        self.push(Instruction::Loop);
        self.push(Instruction::BreakUnless(self.expect(condition(), DType::Bool, "a condition")));
        let result = body();
        self.push(Instruction::End);
        result
    }

    /// Runs `body` with each index from 0 to just below `count`.
    pub fn repeat<'b, R>(
        &'b self,
        count: impl Operand<'b>,
        body: impl FnOnce(Value<'b>) -> R,
    ) -> R {
        self.repeat_range(0, count, 1, body)
    }

    /// Runs `body` with `start`, `start + step` and so on, while that is below `end` and a further
    /// step would not overflow. All are of the target's [index dtype](Target::index_dtype).
    pub fn repeat_range<'b, R>(
        &'b self,
        start: impl Operand<'b>,
        end: impl Operand<'b>,
        step: u32,
        body: impl FnOnce(Value<'b>) -> R,
    ) -> R {
        let dtype = self.target.index_dtype();
        if step == 0 || step > i32::MAX as u32 {
            self.fail(error!(InvalidArgument, "a loop's step of {step} is not from 1 to 2³¹ - 1"));
        }
        let greatest = Range::whole(Type::of(dtype)).high;
        let start = self.index(start);
        let end = self.index(end).min((greatest - i128::from(step) + 1) as i64);
        let next = self.variable(start);

        self.push(Instruction::Loop);
        let index = next.get();
        // The index never wraps, because of the limit on `end`. See Note [Known ranges].
        let range = Range::new(start.range().low, greatest);
        self.body().narrow(index.id, range);
        self.push(Instruction::BreakUnless(index.lt(end).id));
        let result = body(index);
        next.set(index + step);
        self.push(Instruction::End);
        result
    }

    /// Waits for all threads of the workgroup, and makes their writes visible to each other. They
    /// must all reach the same barrier.
    pub fn barrier(&self) {
        self.expect_groups("a barrier");
        self.push(Instruction::Barrier);
    }

    /// The number of instructions so far, with constants and those that will prove to be unused.
    // Hidden because only `ebbtide-lower` needs it, to weigh what a formula costs.
    #[doc(hidden)]
    pub fn size(&self) -> usize {
        self.body().size()
    }

    /// The number of the innermost branch or loop that is being built.
    ///
    /// A value holds only while the block in which it was asked for [is open](Self::is_open). That
    /// goes for a constant too, which may have been folded from a branch's condition.
    // Hidden because only `ebbtide-lower` needs it, to reuse values that it has made.
    #[doc(hidden)]
    pub fn block(&self) -> usize {
        self.body().current_block()
    }

    /// Whether the [block](Self::block) with this number has yet to end.
    // Hidden because only `ebbtide-lower` needs it, to reuse values that it has made.
    #[doc(hidden)]
    pub fn is_open(&self, block: usize) -> bool {
        self.body().is_open(block)
    }

    /// Records a mistake, unless there has been one.
    // Hidden because only `ebbtide-lower` needs it, to report mistakes of its own.
    #[doc(hidden)]
    pub fn fail(&self, error: Error) {
        self.body().fail(error);
    }

    /// Returns the first mistake so far, if there has been one.
    // Hidden because only `ebbtide-lower` needs it, to give up on a kernel early.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        self.body().check()
    }

    /// Returns the kernel, or the first mistake that was made in building it.
    pub fn finish(self) -> Result<Kernel> {
        let Self { target, groups, threads, .. } = self;
        let scalars = self.scalars.into_inner();
        let (instructions, memories) = self.body.into_inner().finish()?;
        let params = memories.iter().filter(|it| it.is_argument()).count() + scalars.len();
        ensure!(
            params <= MAX_PARAMS,
            LimitExceeded,
            "a kernel has {params} parameters; the limit is {MAX_PARAMS}"
        );
        let limits =
            [(Space::Local, "local", MAX_LOCAL_BYTES), (Space::Shared, "shared", MAX_SHARED_BYTES)];
        for (space, name, most) in limits {
            let arrays = memories.iter().filter(|it| it.space == space);
            let bytes = arrays.fold(0u64, |sum, it| sum.saturating_add(it.bytes()));
            ensure!(
                bytes <= most,
                LimitExceeded,
                "a kernel has {bytes} bytes of {name} arrays; the limit is {most}"
            );
        }
        Ok(Kernel { target, groups, threads, memories, scalars, instructions })
    }

    pub(crate) fn body(&self) -> RefMut<'_, Body> {
        self.body.borrow_mut()
    }

    pub(crate) fn push(&self, instruction: Instruction) {
        self.body().push(instruction);
    }

    pub(crate) fn evaluate(&self, dtype: DType, expr: Expr) -> Value<'_> {
        let id = self.body().evaluate(Type::of(dtype), expr);
        Value { builder: self, id, dtype }
    }

    /// Whether values can have this dtype. If not, that is a mistake.
    pub(crate) fn supports(&self, dtype: DType) -> bool {
        let is_supported = !matches!(Kind::of(dtype), Kind::Other);
        if !is_supported {
            self.fail(error!(Unsupported, "a kernel has no {dtype} values; use their real parts"));
        }
        is_supported
    }

    /// Returns the id of `value`. It is a mistake if that has another dtype or another builder.
    pub(crate) fn expect(&self, value: Value<'_>, dtype: DType, role: &str) -> usize {
        if !std::ptr::eq(self, value.builder) {
            self.fail(error!(InvalidArgument, "{role} belongs to another kernel"));
            return crate::body::PLACEHOLDER;
        }
        if value.dtype != dtype {
            self.fail(error!(InvalidArgument, "{role} must be {dtype}, not {}", value.dtype));
        }
        value.id
    }

    pub(crate) fn expect_groups(&self, what: &str) {
        if let Launch::Items(_) = self.launch {
            self.fail(error!(InvalidArgument, "{what} needs a launch by groups, not by items"));
        }
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Builder({:?}, {:?})", self.target, self.launch)
    }
}
