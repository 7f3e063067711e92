//! Runs a StableHLO module on `.npy` files, with no Python in the process:
//!
//! ```text
//! cargo run --example run_module -- --plugin xla_cpu_pjrt.so model.mlir x.npy w.npy --out results
//! ```

use std::fs::{self, File};
use std::io::{BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use ebbtide::{Array, Client, DType, LoadOptions, StableHlo};
use npyz::{NpyHeader, Order, TypeStr, WriterBuilder};

/// Runs a StableHLO module on .npy files
#[derive(Parser)]
struct Arguments {
    /// The module, as text or bytecode
    module: PathBuf,
    /// A .npy file for each of its parameters
    inputs: Vec<PathBuf>,
    /// The PJRT plugin. The default is "xla-cpu" in PJRT_NAMES_AND_LIBRARY_PATHS
    #[arg(long)]
    plugin: Option<PathBuf>,
    /// The folder for output0.npy, output1.npy and so on
    #[arg(long, default_value = ".")]
    out: PathBuf,
}

/// NumPy's description of `dtype` in this machine's byte order, such as `<f4`.
fn type_string(dtype: DType) -> Result<TypeStr> {
    let kind = match dtype {
        DType::Bool | DType::I8 | DType::U8 => &dtype.name()[..1],
        // NumPy itself lacks bfloat16, and the other dtypes of one byte.
        _ if dtype == DType::Bf16 || dtype.size() == 1 => bail!("a .npy file cannot hold {dtype}"),
        _ => &dtype.name()[..1],
    };
    let native = if cfg!(target_endian = "big") { '>' } else { '<' };
    Ok(format!("{}{kind}{}", if dtype.size() == 1 { '|' } else { native }, dtype.size()).parse()?)
}

fn read(client: &Client, path: &Path) -> Result<Array> {
    let mut file = BufReader::new(File::open(path)?);
    let header = NpyHeader::from_reader(&mut file)?;
    ensure!(header.order() == Order::C, "it is in Fortran order; save it with ascontiguousarray");
    let matches = |dtype: &&DType| {
        type_string(**dtype).is_ok_and(|it| header.dtype() == npyz::DType::Plain(it))
    };
    let dtype = DType::ALL.iter().find(matches);
    let dtype = dtype.with_context(|| format!("no array can hold {}", header.dtype().descr()))?;
    let shape: Vec<usize> =
        header.shape().iter().map(|&dim| dim.try_into()).collect::<Result<_, _>>()?;
    let mut bytes = Vec::new();
    std::io::copy(&mut file, &mut bytes)?;
    Ok(client.current_stream()?.put_bytes(&bytes, *dtype, shape)?)
}

fn write(array: &Array, path: &Path) -> Result<()> {
    let shape: Vec<_> = array.shape().iter().map(|&dim| dim as u64).collect();
    let dtype = npyz::DType::Plain(type_string(array.dtype())?);
    let bytes = array.to_bytes()?;
    let header = npyz::WriteOptions::new_header_only().dtype(dtype).shape(&shape);
    let mut file = header.writer(BufWriter::new(File::create(path)?)).write_header_only()?;
    file.write_all(&bytes)?;
    Ok(file.flush()?)
}

fn run(Arguments { module, inputs, plugin, out }: Arguments) -> Result<()> {
    let builder = match plugin {
        // SAFETY: the user who names a plugin on the command line vouches for its code.
        Some(path) => unsafe { Client::builder().plugin(path) },
        None => Client::builder().platform("xla-cpu"),
    };
    let client = builder.build()?;
    let unreadable = |path: &Path| format!("cannot read {}", path.display());
    let code = fs::read(&module).with_context(|| unreadable(&module))?;
    let executable = client.compile_and_load(&StableHlo::new(code), LoadOptions::new())?;
    let arrays = inputs.iter().map(|path| read(&client, path).with_context(|| unreadable(path)));
    let arrays = arrays.collect::<Result<Vec<_>>>()?;
    let execution = executable.execute(&arrays.iter().collect::<Vec<_>>())?;
    execution.future.wait()?;
    fs::create_dir_all(&out)?;
    for (index, array) in execution.outputs.iter().enumerate() {
        let path = out.join(format!("output{index}.npy"));
        write(array, &path).with_context(|| format!("cannot write {}", path.display()))?;
        println!("{}: {}{:?}", path.display(), array.dtype(), array.shape());
    }
    Ok(())
}

fn main() -> Result<()> {
    run(Arguments::parse())
}

#[test]
fn it_turns_npy_files_into_npy_files() -> Result<()> {
    const MODULE: &str = "
    func.func @main(%a: tensor<2x3xf32>, %k: tensor<i64>) -> (tensor<3x2xf32>, tensor<i1>) {
      %t = stablehlo.transpose %a, dims = [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>
      %b = stablehlo.convert %k : (tensor<i64>) -> tensor<i1>
      return %t, %b : tensor<3x2xf32>, tensor<i1>
    }";
    fn save<T: npyz::AutoSerialize>(path: &Path, shape: &[u64], values: &[T]) -> Result<()> {
        let options = npyz::WriteOptions::new().default_dtype().shape(shape);
        let mut writer = options.writer(File::create(path)?).begin_nd()?;
        values.iter().try_for_each(|value| writer.push(value))?;
        Ok(writer.finish()?)
    }
    let folder = tempfile::tempdir()?;
    let [module, a, k, out] =
        ["module.mlir", "a.npy", "k.npy", "out"].map(|it| folder.path().join(it));
    fs::write(&module, MODULE)?;
    save(&a, &[2, 3], &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
    save(&k, &[], &[7i64])?;
    let attempt = |inputs: [&PathBuf; 2]| {
        let inputs = inputs.map(PathBuf::clone).into();
        run(Arguments { module: module.clone(), inputs, plugin: None, out: out.clone() })
    };
    attempt([&a, &k])?;
    let open = |name| npyz::NpyFile::new(File::open(out.join(name))?);
    assert_eq!(open("output0.npy")?.shape(), [3, 2]);
    assert_eq!(open("output0.npy")?.into_vec::<f32>()?, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    assert_eq!(open("output1.npy")?.into_vec::<bool>()?, [true]);
    assert!(attempt([&k, &a]).unwrap_err().to_string().contains("expected float32[2, 3]"));
    assert!(attempt([&a, &module]).unwrap_err().to_string().contains("cannot read"));
    Ok(())
}
