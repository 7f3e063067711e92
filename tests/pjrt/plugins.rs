//! Tests of finding and loading plugins, and of the behaviour of other plugins than XLA's for the
//! CPU, which `mock.c` imitates.

use std::path::PathBuf;

use ebbtide::ErrorKind::{
    CallbackFailed, Forked, InvalidArgument, InvalidSetting, Unavailable, Unsupported,
};
use ebbtide::{
    Client, HostArray, HostCallback, LoadOptions, MemoryKind, Result, StableHlo, Topology,
    ValueType, plugin_platforms, register_plugin,
};
use ebbtide_backend_pjrt::Plugin;
use ebbtide_testkit::conformance::{ramp, values};
use ebbtide_testkit::{Gate, alone, assert_fails};

use crate::support::*;

const VARIABLE: &str = "PJRT_NAMES_AND_LIBRARY_PATHS";

fn open(path: impl Into<PathBuf>) -> Result<Client> {
    // SAFETY: every test passes XLA's plugin, a mock of it, or a harmless file that is no plugin.
    uncached(unsafe { Client::builder().plugin(path) })
}

/// Compiles `source` as a library, with the macros that `mock.c` expects, and opens it as a plugin.
fn open_library(source: &str, change: &str) -> Result<Client> {
    let folder = tempfile::tempdir().unwrap();
    let real = format!("-DREAL={:?}", plugin_path("xla-cpu"));
    let change = format!("-DCHANGE={change}");
    let built =
        cc(source, &["-shared", "-fPIC", "-o", "mock.so", "-ldl", &real, &change], folder.path());
    assert!(built.status.success(), "{built:?}");
    open(folder.path().join("mock.so"))
}

/// Starts a client of the mock plugin, whose table has been altered by the C statement `change`.
fn mock(change: &str) -> Result<Client> {
    open_library(include_str!("mock.c"), change)
}

#[test]
fn a_client_describes_its_plugin() -> Result<()> {
    let client = builder(false).device_count(2).build()?;
    assert_eq!(
        (client.raw_platform(), client.runtime_type(), client.device_count()),
        ("cpu", "external", 2)
    );
    assert_eq!(client.stablehlo_version()?, Some([1, 13, 3]));
    assert!(client.attributes().contains(&("pjrt_c_api_minor_version".to_owned(), 81.into())));
    let handles =
        |name| client.devices().iter().map(|it| it.native_handle(name)).collect::<Result<Vec<_>>>();
    let clients = handles("PJRT_Client")?;
    let devices = handles("PJRT_Device")?;
    assert!(clients[0] != 0 && clients[0] == clients[1] && devices[0] != devices[1]);
    // SAFETY: the table lives as long as the process, and has the version that we declare.
    let table = unsafe { &*(handles("PJRT_Api")?[0] as *const ebbtide_pjrt_sys::Api) };
    assert_eq!(table.pjrt_api_version.minor_version, 81);
    assert_fails(
        Topology::of_plugin("xla-cpu", "", &[]),
        Unsupported,
        "cannot describe the topology",
    );
    Ok(())
}

#[test]
fn plugins_are_platforms_by_registration_and_by_the_environment() {
    let path = plugin_path("xla-cpu");
    alone(&[(VARIABLE, &format!("xla-cpu:{0}, cpu:{0}", path.display()))], || {
        // SAFETY: one path is that of XLA's plugin, and the other files do not exist.
        unsafe {
            register_plugin("mine", &path);
            register_plugin("gone", "no-such-file.so");
            register_plugin("xla-cpu", "overruled.so");
        }
        assert_eq!(plugin_platforms()?, ["gone", "mine", "pjrt-cpu", "xla-cpu"]);
        let build = |name| Client::builder().platform(name).build();
        for (name, runtime) in [
            ("mine", "external"),
            ("pjrt-cpu", "external"),
            ("xla-cpu", "external"),
            ("cpu", "engine"),
        ] {
            assert_eq!(build(name)?.runtime_type(), runtime);
        }
        assert_fails(build("gone"), Unavailable, "no-such-file.so");
        assert_fails(build("tpu"), Unavailable, "and the PJRT plugins [\"gone\", ");
        Ok(())
    });
}

#[test]
fn a_malformed_variable_stops_only_plugins() {
    alone(&[(VARIABLE, "just-a-name")], || {
        assert_fails(
            Client::builder().platform("xla-cpu").build(),
            InvalidSetting,
            "\"just-a-name\"",
        );
        Client::builder().platform("cpu").build().map(drop)
    });
}

#[test]
fn a_file_that_is_no_plugin_is_named() {
    assert_fails(
        open("no-such-file.so"),
        Unavailable,
        "cannot use no-such-file.so as a PJRT plugin",
    );
    assert_fails(open(std::env::temp_dir()), Unavailable, "not a file");
    assert_fails(
        open(plugin_path("xla-cpu").with_file_name("__init__.py")),
        Unavailable,
        "no library",
    );
    assert_fails(open_library("int other;", ""), Unavailable, "no function GetPjrtApi");
    assert_fails(
        open_library("void* GetPjrtApi(void) { return 0; }", ""),
        Unavailable,
        "returned nothing",
    );
}

#[test]
fn a_plugin_of_another_version_is_refused() {
    assert_fails(mock("ours.pjrt_api_version.major_version = 1"), Unavailable, "version 1.81");
    assert_fails(mock("ours.pjrt_api_version.minor_version = 56"), Unavailable, "version 0.56");
    assert_fails(mock("ours.struct_size = 16"), Unavailable, "16 bytes");
    assert_fails(mock("ours.PJRT_Client_Create = NULL"), Unsupported, "no PJRT_Client_Create");
}

#[test]
fn an_older_plugin_works_without_the_functions_past_its_table() -> Result<()> {
    let older = mock(
        "ours.pjrt_api_version.minor_version = 57; \
         ours.struct_size = offsetof(PJRT_Api, PJRT_Buffer_CopyToMemory); \
         memset((char*)&ours + ours.struct_size, 0xff, sizeof ours - ours.struct_size)",
    )?;
    let text = double("100000xui32", DONATED);
    let x = older.put(ramp(0, 100_000), [100_000])?;
    let y = run(&load(&older, &text)?, &[&x.copy_to(x.memory())?])?;
    assert_eq!(values(&y.slice(99_999..)?)?, [199_998]);
    assert_fails(load_calling(&older, &text, adding(1)), Unsupported, "no FFI extension");
    let newer = client()?.compile(&StableHlo::new(text))?;
    assert_fails(
        older.load(&newer, LoadOptions::new()),
        InvalidArgument,
        "this client is cpu (PJRT 0.57",
    );
    Ok(())
}

#[test]
fn a_plugin_is_told_of_exports_and_is_lent_nothing_that_is_written() -> Result<()> {
    let client = mock("be_strict()")?;
    let x = client.put(ramp(0, 100_000), [100_000])?;
    // The mock reports the external references as the bytes in use.
    let references = || client.device(0)?.memory_stats().map(|it| it.bytes_in_use);
    let exports = [x.export()?, x.export()?];
    assert_eq!(references()?, 1);
    let copy = x.copy_to(x.memory())?;
    assert_eq!(values(&copy)?, ramp(0, 100_000));
    drop(exports);
    let doubled = run(&load(&client, &double("100000xui32", DONATED))?, &[&x])?;
    assert_eq!((values(&doubled)?[1], references()?), (2, 0));

    #[repr(align(64))]
    struct Aligned([u32; 4]);
    static mut HOST: Aligned = Aligned([1; 4]);
    // SAFETY: this test runs once, and nothing else names the static.
    let host = unsafe { (&raw mut HOST).as_mut_unchecked() };
    let shared = client.current_stream()?.alias_mut(&mut host.0[..], [4])?;
    client.current_stream()?.fill(&shared, 2u32)?;
    assert_eq!(values(&run(&load(&client, &double("4xui32", ""))?, &[&shared])?)?, [4; 4]);
    Ok(())
}

#[test]
fn a_failed_call_of_the_plugin_is_reported() -> Result<()> {
    let failing = |function: &str| mock(&format!("ours.PJRT_{function} = (void*)fail"));
    let text = double("4xui32", "");
    assert_fails(load(&failing("Executable_GetCompiledMemoryStats")?, &text), InvalidArgument, "");
    assert_fails(failing("Device_MemoryStats")?.device(0)?.memory_stats(), InvalidArgument, "");
    let client = failing("Buffer_CopyToMemory")?;
    let elsewhere = client.device(0)?.memory(MemoryKind::PinnedHost)?;
    let copy = client.put(ramp(0, 100_000), [100_000])?.copy_to(&elsewhere)?;
    assert_fails(copy.block_until_ready(), InvalidArgument, "");
    Ok(())
}

#[test]
fn an_output_is_in_the_memory_that_the_plugin_names() -> Result<()> {
    let client = mock("ours.PJRT_Executable_OutputMemoryKinds = unpinned_output")?;
    let y = run(&load(&client, &double("4xui32", ""))?, &[&client.put(ramp(0, 4), [4])?])?;
    assert_eq!(y.memory().kind(), MemoryKind::UnpinnedHost);
    Ok(())
}

#[test]
fn a_module_does_not_load_on_another_version_of_its_plugin() -> Result<()> {
    let other = mock("ours.PJRT_Client_PlatformVersion = other_version")?;
    let module = client()?.compile(&StableHlo::new(double("4xui32", "")))?;
    assert_fails(other.load(&module, LoadOptions::new()), InvalidArgument, "[built today]");
    Ok(())
}

#[test]
fn callbacks_work_with_version_2_of_the_ffi_extension() {
    // XLA accepts only one handler for a name, so this test needs a process of its own.
    alone(&[], || {
        let client = mock("use_ffi_version_2()")?;
        let y = run(&load_calling(&client, CALL, adding(1))?, &[&client.put(ramp(0, 4), [4])?])?;
        assert_eq!(values(&y)?, ramp(1, 4));
        Ok(())
    });
}

#[test]
fn send_and_recv_reach_their_callback_and_a_failure_leaves_no_device_waiting() -> Result<()> {
    let client = mock("")?;
    let four = ValueType::of::<u32>([4])?;
    let x = client.put(ramp(1, 4), [4])?;
    let text = double("4xui32", "");
    let attempt = |callback| values(&run(&load_calling(&client, &text, callback)?, &[&x])?);
    let exchange = |sends: &[ValueType], result: &ValueType, inner: HostCallback| {
        let sends = sends.iter().map(|it| (1, it.clone()));
        HostCallback::send_recv(sends, [(2, result.clone())], move |call| {
            inner.invoke_unchecked(call)
        })
    };
    let one = std::slice::from_ref(&four);
    let constant =
        |len| HostCallback::new(move |_| Ok(vec![HostArray::new(&ramp(7, len), [len])?]));
    assert_eq!(attempt(exchange(one, &four, adding(100)))?, ramp(101, 4));
    assert_eq!(attempt(exchange(&[], &four, constant(4)))?, ramp(7, 4));
    assert_fails(
        attempt(exchange(one, &four, HostCallback::new(|_| Err("no".into())))),
        CallbackFailed,
        "no",
    );
    let two = ValueType::of::<u32>([2])?;
    assert_fails(attempt(exchange(one, &two, constant(2))), InvalidArgument, "receives 16 bytes");
    assert_fails(attempt(exchange(&[two], &four, constant(4))), InvalidArgument, "the data has 16");
    assert_fails(
        attempt(exchange(&[four.clone(), four.clone()], &four, adding(1))),
        InvalidArgument,
        "channel 1 is given twice",
    );
    Ok(())
}

#[test]
fn a_failing_callback_with_no_operand_runs_once_for_all_its_results() -> Result<()> {
    let client = mock("")?;
    let (called, calls) = std::sync::mpsc::channel();
    let four = ValueType::of::<u32>([4])?;
    let failing = HostCallback::send_recv([], [(2, four.clone()), (3, four)], move |_| {
        called.send(()).unwrap();
        Err("no".into())
    });
    let executable = load_calling(&client, &double("4xui32", ""), failing)?;
    let y = run(&executable, &[&client.put(ramp(1, 4), [4])?])?;
    assert_fails(values(&y), CallbackFailed, "no");
    assert_eq!(calls.try_iter().count(), 1);
    Ok(())
}

#[test]
fn a_forked_child_gets_errors_and_drops_what_it_inherited() {
    alone(&[], || {
        let parent = client()?;
        let double = load(&parent, &double("4xui32", ""))?;
        let x = parent.put(ramp(0, 4), [4])?;
        // SAFETY: the child takes no lock that another thread may hold, and ends with `_exit`.
        let status = unsafe {
            let child = libc::fork();
            let mut status = -1;
            if child == 0 {
                let errors = [run(&double, &[&x]).err(), load(&parent, CALL).err(), client().err()];
                let refused =
                    errors.iter().all(|it| it.as_ref().is_some_and(|it| it.kind() == Forked));
                drop((double, x, parent));
                libc::_exit(i32::from(!refused));
            }
            libc::waitpid(child, &raw mut status, 0);
            status
        };
        assert_eq!((status, values(&run(&double, &[&x])?)?), (0, vec![0, 2, 4, 6]));
        Ok(())
    });
}

/// These are the remaining ways for a child to reach the backend. See its `locks.rs`.
#[test]
fn a_forked_child_can_use_no_module_or_plugin_and_drops_exports_and_futures() {
    alone(&[], || {
        let parent = client()?;
        let module = parent.compile(&StableHlo::new(double("4xui32", "")))?;
        let x = parent.put(ramp(0, 4), [4])?;
        let export = x.export()?;
        let gate = Gate::default();
        let pending = parent.current_stream()?.call(gate.pass())?;
        // SAFETY: the library is XLA's CPU plugin.
        let plugin = unsafe { Plugin::open(plugin_path("xla-cpu")) }?;
        // SAFETY: the child takes no lock that another thread may hold, and ends with `_exit`.
        let status = unsafe {
            let child = libc::fork();
            if child == 0 {
                let errors = [
                    module.serialize().err(),
                    pending.wait().err(),
                    plugin.client(&[]).err(),
                    plugin.topology("", &[]).err(),
                ];
                let refused =
                    errors.iter().all(|it| it.as_ref().is_some_and(|it| it.kind() == Forked));
                drop((export, x, module, pending, parent));
                libc::_exit(i32::from(!refused));
            }
            let mut status = -1;
            libc::waitpid(child, &raw mut status, 0);
            status
        };
        assert_eq!(status, 0);
        drop(gate);
        pending.wait()
    });
}
