//! Tests of compiled kernels: their targets, their stored format, and what their cache keys depend
//! on.

use ebbtide::ErrorKind::{InvalidArgument, Unsupported};
use ebbtide_backend_cuda::{CudaDriver, CudaOptions, compiler_for};
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::kernel::{Code, Signature, Source};
use ebbtide_runtime_core::wire::Writer;
use ebbtide_testkit::assert_fails;

use crate::kernels::{PLAIN, SAXPY, ptx_text};
use crate::target::setting;

fn cuda(code: &str, flags: &[&str]) -> Source {
    let mut source = Source::new(Code::Cuda(code.to_owned()));
    source.flags = flags.iter().map(|&flag| flag.to_owned()).collect();
    source
}

fn compile(target: &str, source: &Source) -> Result<Vec<u8>> {
    // SAFETY: no flag of these tests runs code.
    unsafe { compiler_for(target, CudaOptions::default())?.compile(source) }.map(|it| it.0)
}

fn load(binary: &[u8]) -> Result<Signature> {
    let source = Source::new(Code::Binary(binary.into()));
    // SAFETY: loading runs none of the kernel's code, and it is never launched.
    unsafe { CudaDriver::new(CudaOptions::default())?.load(source) }.map(|it| it.1)
}

#[test]
fn a_target_that_is_no_architecture_is_refused() -> Result<()> {
    let many = ["sm_90"; 33].join(",");
    for target in ["", "90", "sm_", "sm_9", "sm_+90", "sm_090", "sm_90a", "sm_90,", "x86_64", &many]
    {
        assert_fails(
            compiler_for(target, CudaOptions::default()).map(drop),
            InvalidArgument,
            "like `sm_90`",
        );
    }
    assert_eq!(compiler_for("sm_90,sm_80,sm_90", CudaOptions::default())?.target(), "sm_80,sm_90");
    Ok(())
}

#[test]
fn a_binary_loads_only_on_its_own_architectures_and_a_driver_as_new_as_its_compiler() -> Result<()>
{
    let _setting = setting(c"capability", 86);
    let source = cuda(PLAIN, &["-lineinfo"]);
    let driver = CudaDriver::new(CudaOptions::default())?;
    assert_eq!(driver.compiler().unwrap().target(), "sm_86");
    ["sm_80", "sm_86", "sm_75,sm_86"].into_iter().try_for_each(|it| driver.check_target(1, it))?;
    for target in ["sm_75", "sm_89", "sm_90"] {
        assert_fails(driver.check_target(1, target), InvalidArgument, "compile it for sm_86");
    }
    assert_fails(load(&compile("sm_90", &source)?), InvalidArgument, "was compiled for sm_90");
    // The stand-in loads only a cubin for exactly its own capability, so this shows which was
    // chosen.
    let several = compile("sm_80,sm_86,sm_89", &source)?;
    assert_eq!(load(&several)?.name, "saxpy");
    let _setting = setting(c"version", 12_080);
    assert_fails(load(&several), Unsupported, "NVRTC 13, and the driver is for CUDA 12.8");
    Ok(())
}

#[test]
fn ptx_passes_through_in_version_1_of_the_format_and_a_damaged_binary_is_refused() -> Result<()> {
    let text = ptx_text()?;
    let mut source = Source::new(Code::Ptx(text.clone()));
    assert_fails(compile("sm_90", &source), Unsupported, "no GPU cannot tell a kernel's entry");
    source.entry = Some("saxpy".to_owned());
    assert_fails(compile("sm_90", &source), Unsupported, "no GPU cannot tell a kernel's params");
    source.params = Some(SAXPY[1..].to_vec());
    assert_fails(load(&compile("sm_90", &source)?), InvalidArgument, "bytes, not [8, 4, 4]");
    source.params = Some(SAXPY.to_vec());

    let mut out = Writer::default();
    let signature = Signature::new("saxpy", SAXPY.to_vec());
    let head =
        out.raw(b"ebb-cuda").tag(1).put(&signature).put(&false).put(&None::<u32>).finish()?;
    let no_code = [&head[..], &[0; 8]].concat();
    out.raw(&head).put(&1u64).put(&None::<u32>).bytes(b"saxpy").bytes(text.as_bytes());
    let mut stored = out.finish()?;
    assert!(compile("sm_90", &source)? == stored);
    assert_eq!(load(&stored)?, signature);

    (0..stored.len()).for_each(|len| assert_fails(load(&stored[..len]), InvalidArgument, ""));
    assert_fails(load(&no_code), InvalidArgument, "has no code");
    assert_fails(load(&[&stored[..], &[0]].concat()), InvalidArgument, "follow its end");
    assert_fails(load(&stored[1..]), InvalidArgument, "compiled for the cuda backend");
    stored[8] = 2;
    assert_fails(load(&stored), Unsupported, "has format 2");
    Ok(())
}

fn dependencies(source: &Source) -> Result<Option<Vec<u8>>> {
    // SAFETY: no flag of these tests runs code.
    unsafe { compiler_for("sm_90", CudaOptions::default())?.dependencies(source) }
}

#[test]
fn source_that_might_read_unknown_files_has_no_dependencies() -> Result<()> {
    for code in [
        "#include \"cuda_fp16.h\"",
        "#include </tmp/own.h>",
        "#include <../include/cuda_fp16.h>",
        "#include <own.h>",
        "#define OWN \"own.h\"\n#include OWN",
        "# /* */ include \"own.h\"",
        "#inc\\\nlude \"own.h\"",
        "%:include \"own.h\"",
        "??=include \"own.h\"",
        "#if __has_include(\"own.h\")\n#endif",
    ] {
        assert_eq!(dependencies(&cuda(code, &[]))?, None, "{code}");
    }
    for flag in ["-I.", "--include-path=.", "-include=own.h", "--pre-include=own.h", "--use-pch=a"]
    {
        assert_eq!(dependencies(&cuda(PLAIN, &[flag]))?, None, "{flag}");
    }
    assert_eq!(dependencies(&Source::new(Code::Ptx(ptx_text()?)))?, None);
    let known = cuda("// We include one.\n# include <cuda_fp16.h>", &["-DN=1", "--std=c++17"]);
    assert!(dependencies(&known)?.is_some_and(|it| Some(it) == dependencies(&known).unwrap()));
    Ok(())
}
