//! The edges of library calls that need no particular backend.
#![cfg(feature = "cpu")]

use std::sync::Mutex;

use ebbtide::{Array, Client, ErrorKind, Graph, LoadOptions, Param, Result, Source};
use ebbtide_testkit::{TIMEOUT, assert_fails, eventually, on_drop};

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

#[test]
fn the_error_of_a_call_in_a_loop_is_let_go_of_with_its_future() -> Result<()> {
    #[derive(Debug)]
    struct Holding(Array);
    impl std::error::Error for Holding {}
    impl std::fmt::Display for Holding {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "it holds {} elements", self.0.size())
        }
    }
    let client = cpu()?;
    let stream = client.stream()?;
    let array = Mutex::new(Some(stream.put(&[0u32; 4][..], [4])?));
    // SAFETY: the function has no arguments.
    let source = unsafe {
        Source::library_call("f", &[], move |_| {
            array.lock().unwrap().take().map_or(Ok(()), |it| Err(Holding(it).into()))
        })
    };
    let kernel = client.kernel(source)?;
    let mut graph = Graph::new("loop");
    graph.repeat(100, |graph, _| {
        graph.launch(&kernel, 1, ());
        Ok(())
    })?;
    let executable = client.compile_and_load(&graph, LoadOptions::new())?;
    stream.execute(&executable, &[])?;
    assert_fails(stream.synchronize(), ErrorKind::CallbackFailed, "it holds 4");
    eventually("the error's array is dropped", || client.live_arrays().unwrap().is_empty());
    Ok(())
}
