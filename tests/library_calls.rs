//! The edges of library calls that need no particular backend.
#![cfg(feature = "cpu")]

use ebbtide::{Client, ErrorKind, Param, Result, Source};
use ebbtide_testkit::{TIMEOUT, assert_fails, on_drop};

fn cpu() -> Result<Client> {
    Client::builder().platform("cpu").build()
}

#[test]
fn a_struct_that_is_not_one_scalar_is_refused_as_a_parameter() -> Result<()> {
    for size in [3, 24] {
        // SAFETY: the function touches no argument.
        let source = unsafe { Source::library_call("f", &[Param::Opaque(size)], |_| Ok(())) };
        assert_fails(cpu()?.kernel(source), ErrorKind::Unsupported, &format!("of {size} bytes"));
    }
    Ok(())
}

#[test]
fn a_kept_value_whose_destructor_panics_does_not_stop_the_stream() -> Result<()> {
    let client = cpu()?;
    // SAFETY: the function has no arguments.
    let source = unsafe {
        Source::library_call("f", &[], |call| {
            call.keep(on_drop(|| panic!("planned")));
            Ok(())
        })
    };
    let stream = client.stream()?;
    stream.launch(&client.kernel(source)?, 1, ())?.wait_timeout(TIMEOUT)?;
    stream.synchronize_timeout(TIMEOUT)
}
