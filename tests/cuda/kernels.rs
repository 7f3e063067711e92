//! Tests of kernels as CUDA C++, PTX and cubins, and of their launches.

use ebbtide::DType::*;
use ebbtide::ErrorKind::{Compile, DeviceLost, InvalidArgument, LimitExceeded, Unsupported};
use ebbtide::{Access, Client, Complex, F16 as Half, Grid, MemoryKind, Param, Result, Source};
use ebbtide_backend_cuda::Nvrtc;
use ebbtide_testkit::conformance::{Target, ramp};
use ebbtide_testkit::{alone, assert_fails};

use crate::target::{Cuda, ONE_THREAD, on_cuda, source};

const KERNELS: &str = include_str!("kernels.cu");
pub(crate) const PLAIN: &str = include_str!("plain.cu");
/// The parameters of the kernel in `plain.cu`, as a user would give them for its PTX.
pub(crate) const SAXPY: [Param; 4] =
    [Param::Opaque(8), Param::Opaque(8), Param::Scalar(F32), Param::Scalar(I32)];

/// The kernel in `plain.cu`, compiled for `sm_90` unless `flags` name another architecture.
pub(crate) fn compiled(flags: &[&str]) -> Result<Vec<u8>> {
    let flags: Vec<_> = flags.iter().map(|&flag| flag.to_owned()).collect();
    Ok(Nvrtc::find(13, 90)?.compile(PLAIN, None, &flags, 90)?.image)
}

/// The PTX of `plain.cu`, marked with a version that every driver of CUDA 12 loads.
pub(crate) fn ptx_text() -> Result<String> {
    let text = String::from_utf8(compiled(&["-arch=compute_75"])?).unwrap();
    let lines =
        text.lines().map(|line| if line.starts_with(".version") { ".version 8.0" } else { line });
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

pub(crate) fn ptx() -> Result<Source> {
    let text = ptx_text()?;
    // SAFETY: `check_saxpy` gives it arrays of the size that it names.
    Ok(unsafe { Source::ptx(&text) })
}

/// Loads `source`, which is some form of `plain.cu`, and checks its result and its refusals.
pub(crate) fn check_saxpy(client: &Client, source: Source) -> Result<()> {
    let saxpy = client.kernel(source)?;
    let stream = client.stream()?;
    let x = stream.put([2f32; 1001], [1001])?;
    let y = stream.put([1f32; 1002], [1002])?;
    assert_fails(stream.launch(&saxpy, 1001, (&x, &y, 3f32)), InvalidArgument, "takes 4 arguments");
    assert_fails(stream.launch(&saxpy, 1001, (&x, &y, 3f64, 1001)), InvalidArgument, "argument 2");
    assert_fails(stream.launch(&saxpy, 1001, (&x, &y, 3f32, &x)), InvalidArgument, "argument 3");
    stream.launch(&saxpy, 1001, (&x, &y, 3f32, 1001))?;
    assert_eq!(y.to_vec::<f32>()?, [&[7.0; 1001][..], &[1.0]].concat());
    Ok(())
}

/// CUDA C++ with no entry named.
fn anonymous(code: &str) -> Source {
    // SAFETY: only `PLAIN` is launched, by `check_saxpy`.
    unsafe { Source::cuda(code) }
}

#[test]
fn source_and_ptx_give_the_same_result_and_check_their_arguments() -> Result<()> {
    on_cuda(|client, _| {
        check_saxpy(client, anonymous(PLAIN))?;
        check_saxpy(client, ptx()?)?;
        assert_eq!(client.kernel(ptx()?)?.params(), [8, 8, 4, 4].map(Param::Opaque));
        // SAFETY: `SAXPY` has the kernel's parameters, and the kernel only reads its first array.
        // The other sources are refused, and so never run.
        unsafe {
            let narrowed = client.kernel(ptx()?.access(0, Access::Read))?;
            assert_eq!(narrowed.params()[0], Param::array(None, Access::Read));
            check_saxpy(client, ptx()?.params(&SAXPY))?;
            assert_fails(
                client.kernel(ptx()?.params(&SAXPY[1..])),
                InvalidArgument,
                "[8, 8, 4, 4] bytes, not [8, 4, 4]",
            );
            assert_fails(client.kernel(ptx()?.flag("-O3")), InvalidArgument, "no compiler flags");
            assert_fails(
                client.kernel(anonymous(PLAIN).params(&SAXPY)),
                InvalidArgument,
                "its own",
            );
        }
        Ok(())
    })
}

#[test]
fn parameters_come_from_the_compiler() -> Result<()> {
    on_cuda(|client, _| {
        let scalars = [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, Bf16, F32, F64, C64, C128];
        let arrays = [
            (Some(Bf16), Access::Read),
            (Some(I32), Access::ReadWrite),
            (None, Access::Read),
            (None, Access::ReadWrite),
        ];
        let expected = [
            &scalars.map(Param::Scalar)[..],
            &arrays.map(|(dtype, access)| Param::array(dtype, access)),
        ]
        .concat();
        assert_eq!(client.kernel(source(KERNELS, "every_type"))?.params(), expected);
        let named = |code| {
            client.kernel(anonymous(code)).map(|it| (it.name().to_owned(), it.params().to_vec()))
        };
        let opaque =
            "enum class E : short {}; namespace a { namespace { __global__ void k(E) {} } }";
        assert_eq!(named(opaque)?, ("a::k".to_owned(), vec![Param::Opaque(2)]));
        assert_eq!(
            named("\u{feff}#define K(n) __global__ void n() {}\r\nK(made) // end")?,
            ("made".to_owned(), vec![])
        );
        Ok(())
    })
}

#[test]
fn scalars_halves_and_templates_arrive_intact() -> Result<()> {
    on_cuda(|client, stream| {
        let scalars = client.kernel(source(KERNELS, "scalars"))?;
        let out = stream.zeros::<f64>([6])?;
        stream.launch(
            &scalars,
            ONE_THREAD,
            (&out, -3i8, 60_000u16, -1i64 << 40, Complex { re: 0.5, im: -2.0 }, true),
        )?;
        let scale = client.kernel(source(KERNELS, "blas::scale<double>"))?;
        stream.launch(&scale, 5, (&out, 2f64))?;
        assert_eq!(out.to_vec::<f64>()?, [-6.0, 120_000.0, -2f64.powi(41), 1.0, -4.0, 1.0]);

        let halves = stream.empty::<Half>([2])?;
        stream.launch(
            &client.kernel(source(KERNELS, "narrow"))?,
            2,
            (&stream.put([1.5f32, -0.25], [2])?, &halves),
        )?;
        assert_eq!(halves.to_vec::<Half>()?, [1.5, -0.25].map(Half::from_f32));
        Ok(())
    })
}

#[test]
fn a_launch_can_name_its_grid_block_and_shared_memory_within_stated_limits() -> Result<()> {
    on_cuda(|client, stream| {
        let reverse = client.kernel(source(KERNELS, "reverse"))?;
        let x = stream.put(ramp(0, 48), [48])?;
        let launch = |grid, block, shared_bytes| {
            stream.launch(&reverse, Grid::Blocks { grid, block, shared_bytes }, (&x, 15_000u32))
        };
        // This is more shared memory than the 48 KiB that a kernel gets without asking.
        launch([3, 2, 1], [4, 2, 1], 60_032)?;
        launch([0, 2, 1], [4, 2, 1], 60_032)?;
        let expected: Vec<_> = (0..48).map(|at| at / 8 * 8 + 7 - at % 8).collect();
        assert_eq!(x.to_vec::<u32>()?, expected);

        assert_fails(launch([1; 3], [16, 16, 1], 0), LimitExceeded, "and 128 threads");
        assert_fails(launch([1; 3], [u32::MAX; 3], 0), LimitExceeded, "a block of");
        assert_fails(launch([1; 3], [1, 0, 1], 0), InvalidArgument, "no thread");
        assert_fails(launch([1, 65_536, 1], [1; 3], 0), LimitExceeded, "65535");
        assert_fails(launch([1; 3], [1; 3], 1 << 20), LimitExceeded, "shared memory");
        assert_fails(stream.launch(&reverse, usize::MAX, (&x, 0u32)), LimitExceeded, "2147483647");
        assert_fails(
            stream.launch(&reverse, Grid::Groups([1; 3]), (&x, 0u32)),
            InvalidArgument,
            "a block",
        );
        stream.synchronize()
    })
}

#[test]
fn a_kernel_reaches_pinned_memory_and_is_refused_unpinned() -> Result<()> {
    on_cuda(|client, stream| {
        let increase = client.kernel(Cuda.increase())?;
        let unpinned = stream.with_memory(MemoryKind::UnpinnedHost)?.alias_mut(ramp(0, 9), [9])?;
        assert_fails(
            stream.launch(&increase, 9, (&unpinned, 1u32)),
            InvalidArgument,
            "cannot reach unpinned_host",
        );
        let pinned = stream.with_memory(MemoryKind::PinnedHost)?.copy_of(&unpinned)?;
        stream.launch(&increase, 9, (&pinned, 1u32))?;
        assert_eq!(pinned.to_vec::<u32>()?, ramp(1, 9));
        Ok(())
    })
}

#[test]
fn bad_code_is_explained() -> Result<()> {
    on_cuda(|client, _| {
        let cubin = compiled(&[])?;
        // SAFETY: each of these sources is refused, so none runs.
        let cases = unsafe {
            [
                (anonymous("\n__global__ void k() { oops; }"), Compile, "kernel.cu(2): error"),
                (anonymous(""), Compile, "no kernel"),
                (anonymous("a\0b"), Compile, "zero byte"),
                (anonymous(&" ".repeat(17 << 20)), LimitExceeded, "16777216"),
                (anonymous(KERNELS), Compile, "5 kernels; name the entry among: [narrow, "),
                (source(PLAIN, "daxpy"), Compile, "\"daxpy\" is undefined"),
                (source(PLAIN, "saxpy;\n#error"), InvalidArgument, "a kernel's name"),
                (anonymous(PLAIN).flag("--no-such-flag"), Compile, "--no-such-flag"),
                (
                    anonymous("__global__ void k(int, ebbtide::items) {}"),
                    Compile,
                    "the first parameter",
                ),
                (anonymous("__global__ void k(float &) {}"), Compile, "(float &)"),
                (Source::ptx("nonsense"), Compile, "not PTX"),
                (Source::ptx(".version 8.0\n.target sm_75\nnonsense;"), Compile, "nonsense"),
                (ptx()?.entry("daxpy"), Compile, "no kernel \"daxpy\""),
                (Source::cubin(&[]), Compile, "not a whole cubin"),
                (Source::cubin(&cubin[..cubin.len() - 1]), Compile, "not a whole cubin"),
                (
                    Source::cubin(&std::fs::read("/bin/sh").unwrap()),
                    Compile,
                    "a binary for machine",
                ),
                (Source::wgsl(""), Unsupported, "not WGSL"),
            ]
        };
        cases
            .into_iter()
            .for_each(|(source, kind, text)| assert_fails(client.kernel(source), kind, text));
        check_saxpy(client, anonymous(PLAIN))
    })
}

#[test]
fn a_kernel_that_traps_loses_the_device_and_says_to_restart() {
    alone(&[], || {
        on_cuda(|client, stream| {
            let fail = client.kernel(source(KERNELS, "fail"))?;
            let other = client.stream()?;
            let x = other.put(ramp(0, 4), [4])?;
            x.block_until_ready()?;
            assert_fails(
                stream.launch(&fail, 1, ())?.wait(),
                DeviceLost,
                "the process must restart",
            );
            assert_fails(other.copy_of(&x), DeviceLost, "the process must restart");
            Ok(())
        })
    });
}
