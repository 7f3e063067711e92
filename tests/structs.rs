//! Structs that are passed by value to kernels on the CPU. `tests/cuda/structs.rs` has CUDA's.
#![cfg(not(ebbtide_loom))]

use std::ffi::c_void;

use ebbtide::ErrorKind::{InvalidArgument, LimitExceeded};
use ebbtide::{Access, Arg, Client, DType, Kernel, NoPadding, Param, Result, Source};
use ebbtide_testkit::{Gate, assert_fails};

fn cpu() -> Result<Client> {
    Client::builder().platform("cpu").build()
}

fn c(client: &Client, code: &str) -> Result<Kernel> {
    // SAFETY: these tests launch their kernels only with arrays of the right size.
    client.kernel(unsafe { Source::c(&format!("#include <string.h>\n{code}")) })
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Line {
    slope: f64,
    intercepts: [f32; 3],
    which: u32,
}

// SAFETY: the fields have 8, 12 and 4 bytes, and leave no gap.
unsafe impl NoPadding for Line {}

const LINE: &str = "
    typedef struct { double slope; float intercepts[3]; unsigned which; } Line;
    void line(size_t begin, size_t end, const Line line, const double *x, double *y) {
        for (size_t i = begin; i < end; i++) y[i] = line.slope * x[i] + line.intercepts[line.which];
    }";

#[test]
fn a_struct_is_copied_at_the_launch_and_checked_by_its_size() -> Result<()> {
    let client = cpu()?;
    let stream = client.stream()?;
    let kernel = c(&client, LINE)?;
    assert_eq!(kernel.params()[0], Param::Opaque(24));
    let x = stream.put([1f64, 2.0], [2])?;
    let y = stream.zeros::<f64>([2])?;
    let gate = Gate::default();
    stream.call(gate.pass())?;
    let line = Box::new(Line { slope: 3.0, intercepts: [0.0, 0.0, 0.5], which: 2 });
    stream.launch(&kernel, 2, (Arg::from_struct(&*line), &x, &y))?;
    drop(line);
    drop(gate);
    assert_eq!(y.to_vec::<f64>()?, [3.5, 6.5]);

    let zeros = Arg::from_bytes(&[0; 24]);
    for (args, text) in [
        ([Arg::from_bytes(&[0; 20]), Arg::from(&x), Arg::from(&y)], "24 bytes, got a struct of 20"),
        ([Arg::from(1f64), Arg::from(&x), Arg::from(&y)], "24 bytes, got a scalar of float64"),
        ([zeros, zeros, Arg::from(&y)], "an array of float64, got a struct"),
        ([zeros, Arg::from(&y), Arg::from(&y)], "it overlaps argument 1"),
    ] {
        assert_fails(stream.launch(&kernel, 2, &args[..]), InvalidArgument, text);
    }
    Ok(())
}

#[test]
fn structs_and_unions_of_any_size_and_alignment_arrive_intact() -> Result<()> {
    let code = "
        struct one { char a; };
        union odd { char a[31]; };
        struct aligned { _Alignas(128) char a[128]; };
        struct large { char a[60001]; };
        void echo(size_t b, size_t e, struct one one, union odd odd, unsigned char between,
                struct aligned aligned, char *out, struct large large) {
            memcpy(out, &one, 1);
            memcpy(out + 1, &odd, 31);
            out[32] = between;
            memcpy(out + 33, &aligned, 128);
            memcpy(out + 161, &large, 60001);
        }";
    let client = cpu()?;
    let bytes: Vec<u8> = (0..60162).map(|at| (at % 251) as u8).collect();
    let out = client.zeros::<u8>([bytes.len()])?;
    let part = |range: std::ops::Range<usize>| Arg::from_bytes(&bytes[range]);
    let args = (part(0..1), part(1..32), bytes[32], part(33..161), &out, part(161..60162));
    client.stream()?.launch(&c(&client, code)?, 1, args)?;
    assert!(out.to_vec::<u8>()? == bytes);

    let too_large = "struct s { char a[65537]; }; void f(size_t b, size_t e, struct s v) {}";
    assert_fails(c(&client, too_large), LimitExceeded, "65537 bytes; the limit is 65536");
    Ok(())
}

#[test]
fn a_struct_of_one_pointer_takes_an_array_as_its_address() -> Result<()> {
    let code = "struct s { int *at; }; void f(size_t b, size_t e, struct s v) { v.at[1] = 7; }";
    let client = cpu()?;
    let x = client.zeros::<i32>([2])?;
    client.stream()?.launch(&c(&client, code)?, 1, &x)?;
    assert_eq!(x.to_vec::<i32>()?, [0, 7]);
    Ok(())
}

#[test]
fn a_c_function_gets_the_addresses_of_a_struct_and_of_arrays() -> Result<()> {
    unsafe extern "C" fn store(_: usize, _: usize, args: *const *mut c_void) {
        // SAFETY: the only launch passes a `Line`, and then two arrays of one `f64`.
        unsafe {
            let line = *(*args).cast::<Line>();
            *(*args.add(1)).cast::<f64>() = line.slope;
            *(*args.add(2)).cast::<f64>() = line.which.into();
        }
    }
    let client = cpu()?;
    let params = [Param::Opaque(24), Param::Opaque(8), Param::array(DType::F64, Access::ReadWrite)];
    // SAFETY: `store` uses its arguments as the launch below gives them.
    let kernel = client.kernel(unsafe { Source::c_function("store", store, &params) })?;
    let x = client.zeros::<f64>([2])?;
    let line = Line { slope: 3.0, intercepts: [0.0; 3], which: 2 };
    client.stream()?.launch(&kernel, 1, (Arg::from_struct(&line), &x.row(0)?, &x.row(1)?))?;
    assert_eq!(x.to_vec::<f64>()?, [3.0, 2.0]);
    Ok(())
}
