//! Tests of SPIR-V and of unchecked GLSL on Vulkan, under Khronos's validation layer. They need
//! `glslc`, `glslangValidator` and `spirv-as`, and a device with lavapipe's features.

mod compilers;
#[path = "../vulkan/devices.rs"]
mod devices;
mod features;
mod layouts;

use std::fs;
use std::process::Command;

use ebbtide::{Arg, Result, Source, Stream};

/// Unchecked GLSL with `globals` and `body`, in which `i` is the index of the invocation.
/// Workgroups have four invocations, unless constant 0 says otherwise.
fn glsl_text(extensions: &[&str], globals: &str, body: &str) -> String {
    let extensions: String =
        extensions.iter().map(|name| format!("#extension GL_{name} : require\n")).collect();
    format!(
        "#version 450\n{extensions}layout(local_size_x = 4, local_size_x_id = 0) in;\n{globals}
         void main() {{ uint i = gl_GlobalInvocationID.x; {body} }}"
    )
}

/// A source for [`glsl_text`].
fn glsl(extensions: &[&str], globals: &str, body: &str) -> Source {
    // SAFETY: the tests launch their shaders only on arrays that are long enough.
    unsafe { Source::unchecked_glsl(&glsl_text(extensions, globals, body)).allow_constants() }
}

/// The usual first binding.
const Y: &str = "layout(binding = 0) buffer Y { uint y[]; };";

/// Runs `program` with `options` on a file that holds `text`, and returns the SPIR-V that it makes.
fn build(program: &str, options: &[&str], text: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let [input, output] = ["input.comp", "output"].map(|it| folder.path().join(it));
    fs::write(&input, text).unwrap();
    let mut command = Command::new(program);
    let ran = command.args(options).arg("-o").args([&output, &input]).output();
    let ran = ran.unwrap_or_else(|cause| panic!("{program} cannot be run: {cause}"));
    assert!(ran.status.success(), "{ran:?}");
    fs::read(output).unwrap()
}

fn spirv(module: &[u8]) -> Source {
    // SAFETY: the tests launch their shaders only on arrays that are long enough, and a module that
    // is not valid is refused before it reaches Vulkan.
    unsafe { Source::spirv(module).allow_constants() }
}

/// Runs one workgroup of `source` on an array of `len` zeros and on `args`, and returns the array.
fn run(stream: &Stream, source: Source, len: usize, args: &[Arg<'_>]) -> Result<Vec<u32>> {
    let y = stream.zeros::<u32>([len])?;
    let args = [&[Arg::from(&y)], args].concat();
    stream.launch(&stream.client().kernel(source)?, 1, &args[..])?;
    y.to_vec()
}
