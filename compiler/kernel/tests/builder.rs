//! Tests of what the builder simplifies and refuses. The facade's `tests/printed` runs the kernels.

use std::collections::HashSet;

use ebbtide_kernel::{Builder, DType, Kernel, Launch, Target, Value, storage_dtype};
use ebbtide_runtime_core::kernel::{Access, Code, Grid, Param};
use ebbtide_runtime_core::{ErrorKind, Result};

const TARGETS: [Target; 3] = [Target::C, Target::Cuda, Target::SpirV];

fn build(target: Target, items: u64, code: impl FnOnce(&Builder)) -> Result<Kernel> {
    let b = Builder::new(target, Launch::Items(items));
    code(&b);
    b.finish()
}

#[track_caller]
fn assert_refused(kernel: Result<Kernel>, kind: ErrorKind, words: &str) {
    let error = kernel.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
}

#[test]
fn the_dump_shows_folded_constants_shared_values_and_guards() -> Result<()> {
    let kernel = build(Target::C, 8, |b| {
        let x = b.input(DType::F32, 8);
        let y = b.output(DType::F32, 8);
        let _unused = x.load(0).exp();
        let factor = b.constant(DType::F32, 4).sqrt() + 1;
        let sum = x.load(b.item()) + x.load(b.item() + 1) * factor;
        b.when(sum.gt(x.load(b.item())), || y.store(b.item(), sum));
    })?;
    let expected = "\
kernel for C, 8 groups of 1
m0: float32[8] Input
m1: float32[8] Output
v0: I64 = GroupIndex
v1: F32 = m0[v0]
v3: I64 = Add(v0, 1)
v5: Bool = Less(v3, 8)
v6: F32 = m0[v3] if v5
v8: F32 = Mul(v6, 3.0)
v9: F32 = Add(v1, v8)
v10: Bool = Less(v1, v9)
if v10
  store v9 to m1[v0]
end
";
    assert_eq!(kernel.to_string(), expected);
    Ok(())
}

/// Whether the last store to an array of 1,000 elements, in a launch of as many items, has a guard.
fn is_guarded(target: Target, index: impl for<'b> FnOnce(&'b Builder, &dyn Fn(Value<'b>))) -> bool {
    let kernel = build(target, 1000, |b| {
        let out = b.output(DType::F32, 1000);
        index(b, &|it| out.store(it, 1));
    });
    let dump = kernel.unwrap().to_string();
    dump.lines().rfind(|it| it.contains("to m0[")).unwrap().contains("] if ")
}

#[test]
fn an_index_has_a_guard_unless_it_is_known_to_be_inside() {
    for target in TARGETS {
        assert!(!is_guarded(target, |b, store| store(b.item())));
        assert!(!is_guarded(target, |b, store| store(b.item() % 40 * 25 + b.item() / 40)));
        assert!(!is_guarded(target, |b, store| store(b.scalar(DType::I32).clamp(0, 999))));
        assert!(!is_guarded(target, |b, store| store(b.scalar(DType::U32).min(999))));
        assert!(!is_guarded(target, |b, store| store(b.scalar(DType::U32) % 1000)));
        assert!(!is_guarded(target, |b, store| b.repeat_range(b.item(), 1000, 7, store)));
        assert!(!is_guarded(target, |b, store| b.when(b.item().gt(0), || store(b.item() - 1))));

        assert!(is_guarded(target, |b, store| store(b.item() + 1)));
        assert!(is_guarded(target, |b, store| store(b.item() - 1)));
        assert!(is_guarded(target, |b, store| store(b.scalar(DType::I32).clamp(0, 1000))));
        assert!(is_guarded(target, |b, store| store(b.scalar(DType::I32).min(999))));
        assert!(is_guarded(target, |b, store| store(b.scalar(DType::U32).max(0))));
        assert!(is_guarded(target, |b, store| store(b.scalar(DType::I32).abs() % 1000)));
        assert!(is_guarded(target, |b, store| b.repeat_range(-1, 1000, 1, store)));
        assert!(is_guarded(target, |b, store| b.repeat(b.scalar(DType::I32), store)));
        // What a condition tells holds only within its own branch.
        assert!(is_guarded(target, |b, store| {
            b.branch(b.item().gt(0), || store(b.item() - 1), || store(b.item() - 1));
        }));
        assert!(is_guarded(target, |b, store| {
            b.when(b.item().gt(0), || store(b.item() - 1));
            store(b.item() - 1);
        }));
    }
}

#[test]
fn kernels_are_equal_if_only_unused_work_differs() -> Result<()> {
    let scale = |factor: f64, has_waste: bool| {
        build(Target::SpirV, 256, |b| {
            let x = b.output(DType::F32, 256);
            let element = x.load(b.item());
            if has_waste {
                let _ = b.constant(DType::F32, factor)
                    + b.item().convert(DType::F64).sin().convert(DType::F32);
            }
            x.store(b.item(), element.exp() * factor);
        })
    };
    let kernels = [scale(0.0, false)?, scale(0.0, true)?, scale(-0.0, false)?];
    assert_eq!(kernels[0].to_string(), kernels[1].to_string());
    assert_eq!(HashSet::from(kernels).len(), 2);
    Ok(())
}

#[test]
fn parameters_are_the_arrays_as_they_are_stored_and_then_the_scalars() -> Result<()> {
    let kernel = build(Target::Cuda, 300, |b| {
        let _ = b.scalar(DType::F64);
        b.input(DType::Bf16, 5);
        b.local(DType::F32, 9);
        b.output(DType::I4, 7);
    })?;
    let expected = [
        Param::array(Some(DType::U16), Access::Read),
        Param::array(Some(DType::U8), Access::ReadWrite),
        Param::Scalar(DType::F64),
    ];
    assert_eq!(kernel.params(), expected);
    assert_eq!(kernel.array_bytes(), [10, 7]);
    assert_eq!(
        kernel.grid(),
        Grid::Blocks { grid: [3, 1, 1], block: [128, 1, 1], shared_bytes: 0 }
    );
    assert!(DType::ALL.iter().all(|&it| storage_dtype(it).size() == it.size()));
    Ok(())
}

#[test]
fn any_name_becomes_an_identifier() -> Result<()> {
    let kernel = build(Target::C, 1, |_| {})?;
    let long = "a".repeat(1000);
    let names = [("", "kernel"), ("int", "int_kernel"), ("2 é*/ jit(f)\n#x", "jit_f_x_kernel")];
    for (name, entry) in names.into_iter().chain([(&*long, &*format!("{}_kernel", &long[..64]))]) {
        let source = kernel.source(name)?;
        assert_eq!(source.entry.as_deref(), Some(entry));
        assert!(matches!(source.code, Code::C(it) if it.contains(&format!("void {entry}("))));
    }
    Ok(())
}

#[test]
fn spirv_asks_only_for_the_capabilities_that_its_dtypes_need() -> Result<()> {
    let capabilities = |dtype: DType| -> Result<String> {
        let kernel = build(Target::SpirV, 1, |b| {
            let x = b.output(dtype, 1);
            x.store(0, x.load(0).convert(DType::F32).tan().pow(0.3).convert(dtype));
        })?;
        let Code::SpirV(bytes) = kernel.source("f")?.code else { panic!("it is not SPIR-V") };
        let module = rspirv::dr::load_bytes(bytes).unwrap();
        let names = module.capabilities.iter().map(|it| it.operands[0].to_string());
        let others = names.filter(|it| it != "Shader" && it != "SignedZeroInfNanPreserve");
        Ok(others.collect::<Vec<_>>().join(" "))
    };
    assert_eq!(capabilities(DType::F32)?, "");
    assert_eq!(capabilities(DType::F8E5M2)?, "StorageBuffer8BitAccess");
    assert_eq!(capabilities(DType::F16)?, "StorageBuffer16BitAccess");
    assert_eq!(capabilities(DType::U64)?, "Int64");
    assert_eq!(capabilities(DType::F64)?, "Float64");
    Ok(())
}

#[test]
fn mistakes_are_reported_when_the_kernel_is_finished() {
    let refused = |words, code: fn(&Builder)| {
        assert_refused(build(Target::C, 9, code), ErrorKind::InvalidArgument, words);
    };
    refused("an operand must be int64, not float32", |b| _ = b.item() + b.scalar(DType::F32));
    refused("exp does not take int64", |b| _ = b.item().exp());
    refused("`&` does not take float32", |b| _ = b.scalar(DType::F32) & 1);
    refused("indexing does not take float32", |b| {
        _ = b.input(DType::U8, 1).load(b.scalar(DType::F32));
    });
    refused("a condition must be bool", |b| b.when(b.item(), || {}));
    refused("a stored value must be uint8", |b| b.output(DType::U8, 1).store(0, b.item()));
    refused("stores to an input", |b| b.input(DType::U8, 1).store(0, 1));
    refused("differ in their size", |b| _ = b.item().bitcast(DType::F32));
    refused("after the branch or loop", |b| _ = b.repeat(5, |index| index) + 1);
    refused("a barrier needs a launch by groups", Builder::barrier);
    refused("step of 0", |b| b.repeat_range(0, 5, 0, |_| {}));
    refused("belongs to another kernel", |b| {
        let other = Builder::new(Target::C, Launch::Items(9));
        _ = b.item() + (2..100).fold(other.item(), |sum, it| sum * it);
    });
}

#[test]
fn every_operation_on_every_dtype_builds_or_is_refused() {
    let operations: &[for<'b> fn(Value<'b>) -> Value<'b>] = &[
        |x| -x + !x - x * x,
        |x| x / x % x,
        |x| (x << x) >> x,
        |x| x.pow(x).abs().sign().clamp(x, 3),
        |x| x.count_ones().leading_zeros().mul_high(x),
        |x| x.tan().erf().cbrt().log1p().atan2(x).rsqrt().round(),
        |x| x.reduce_precision(1, 0).total_order_key(),
        |x| x.is_finite().select(x, 1).mul_add(x, x),
    ];
    let mut built = 0;
    for (&dtype, target) in DType::ALL.iter().zip(TARGETS.into_iter().cycle()) {
        for operation in operations {
            let kernel = build(target, 9, |b| {
                let result = operation(b.input(dtype, 9).load(b.item()));
                b.output(result.dtype(), 9).store(b.item(), result);
            });
            match kernel {
                Ok(kernel) => built += usize::from(kernel.source("f").is_ok()),
                Err(error) => assert!(error.to_string().contains(dtype.name()), "{error}"),
            }
        }
    }
    // The 10 integers take four of them, and `U32` a fifth. The 13 floats take five.
    assert_eq!(built, 10 * 4 + 1 + 13 * 5);
}

#[test]
fn a_kernel_past_a_limit_is_refused() {
    fn nest(b: &Builder, depth: u32) {
        if depth > 0 {
            b.repeat(2, |_| nest(b, depth - 1));
        }
    }
    let refused = |words, code: fn(&Builder)| {
        assert_refused(build(Target::SpirV, 128, code), ErrorKind::LimitExceeded, words);
    };
    assert!(build(Target::SpirV, 128, |b| nest(b, 100)).is_ok());
    refused("nested over 100 deep", |b| nest(b, 101));
    refused("257 parameters", |b| (0..257).for_each(|_| _ = b.input(DType::U8, 1)));
    refused("65540 bytes of local arrays", |b| b.local(DType::F32, 16385).store(0, 1));
    refused("has over 2147483647 bytes", |b| _ = b.input(DType::F64, u64::MAX));
    refused("instructions", |b| _ = (0..1 << 17).fold(b.scalar(DType::F32), |x, _| x * x));
    assert_refused(build(Target::SpirV, u64::MAX, |_| {}), ErrorKind::LimitExceeded, "workgroups");
    for (target, threads) in [(Target::C, 2), (Target::Cuda, 0), (Target::SpirV, 1025)] {
        let kernel = Builder::new(target, Launch::Groups { groups: 1, threads }).finish();
        assert_refused(kernel, ErrorKind::LimitExceeded, "threads");
    }
}
