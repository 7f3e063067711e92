//! Settings, modules and callbacks, as Ebbtide's PJRT backend sees them.

use ebbtide::ErrorKind::{CallbackFailed, Compile, InvalidArgument, OutOfMemory, Unsupported};
use ebbtide::{LoadOptions, MemoryKind, Result, StableHlo, ValueType};
use ebbtide_testkit::{alone, assert_fails};

use crate::support::{
    ADD, EXCHANGE, PINNED, UNKNOWN_CALL, answering, builder, client, load, plain_builder,
};

#[test]
fn the_plugin_describes_itself() -> Result<()> {
    let client = client()?;
    assert_eq!(client.raw_platform(), "ebbtide");
    assert!(client.platform_version().contains(" on cpu "));
    assert_eq!(client.stablehlo_version()?, Some([1, 24, 0]));
    assert_eq!(client.device_count(), 2);
    Ok(())
}

#[test]
fn options_win_over_the_environment() {
    alone(&[("EBBTIDE_PLATFORM", "cpu"), ("EBBTIDE_MEMORY_LIMIT", "8MiB")], || {
        let limit = |builder: ebbtide::ClientBuilder| -> Result<u64> {
            Ok(builder.build()?.device(0)?.memory_stats()?.bytes_limit)
        };
        assert_eq!(limit(plain_builder())?, 8 << 20);
        assert_eq!(limit(plain_builder().plugin_option("memory_limit", "4MiB"))?, 4 << 20);
        assert_eq!(limit(plain_builder().plugin_option("memory_limit", 2 << 20))?, 2 << 20);
        Ok(())
    });
}

#[test]
fn a_bad_setting_is_named() {
    alone(&[("EBBTIDE_SPILL", "perhaps")], || {
        assert_fails(builder().build(), InvalidArgument, "EBBTIDE_SPILL: \"perhaps\"");
        let with = |name, value: &str| {
            builder().plugin_option("spill", false).plugin_option(name, value).build()
        };
        assert_fails(with("platform", "xla-cpu"), InvalidArgument, "is not one of");
        assert_fails(with("memory_limit", "much"), InvalidArgument, "the option memory_limit");
        assert_fails(with("colour", "red"), InvalidArgument, "colour: there is no such option");
        assert_fails(with("num_nodes", "2"), Unsupported, "one process");
        Ok(())
    });
}

#[test]
fn running_out_of_memory_is_explained_unless_arrays_may_spill() -> Result<()> {
    let fill = |spill: bool| -> Result<()> {
        let limited = builder().plugin_option("memory_limit", "8MiB").plugin_option("spill", spill);
        let client = limited.build()?;
        let arrays = (0..4u8).map(|value| client.put(vec![value; 3 << 20], [3 << 20]));
        for (value, array) in (0..).zip(arrays.collect::<Result<Vec<_>>>()?) {
            assert_eq!(array.to_vec::<u8>()?.last(), Some(&value));
        }
        Ok(())
    };
    assert_fails(fill(false), OutOfMemory, "8.00 MiB");
    fill(true)
}

#[test]
fn a_module_runs_on_each_device_and_takes_what_is_donated() -> Result<()> {
    let client = client()?;
    for device in client.devices() {
        let module = StableHlo::new(ADD).device_assignment([device.id()]);
        let add = client.compile_and_load(&module, LoadOptions::new())?;
        assert_eq!((add.name(), add.donated()), ("add", &[0][..]));
        assert!(add.code_size() > 0);
        let stream = device.stream()?;
        let x = stream.put([1u32, 2, 3, 4], [4])?;
        let y = client.put([10u32; 4], [4])?.copy_to(&device.default_memory())?;
        let sum = stream.execute(&add, &[&x, &y])?.outputs.remove(0);
        assert_eq!(sum.to_vec::<u32>()?, [11, 12, 13, 14]);
        assert!(x.is_deleted());
        assert!(device.memory_stats()?.bytes_in_use > 0);
    }
    Ok(())
}

#[test]
fn a_stored_module_keeps_its_memories_and_moves_to_another_device() -> Result<()> {
    let bytes = load(&client()?, PINNED)?.serialize()?;
    let client = client()?;
    let device = client.device(1)?;
    let options = LoadOptions::new().devices([device.clone()]);
    // SAFETY: the plugin has just made the code.
    let loaded = unsafe { client.deserialize_executable(&bytes, options) }?;
    let outputs = loaded.execute(&[&device.stream()?.put([1u32, 2, 3, 4], [4])?])?.outputs;
    assert_eq!(outputs[0].memory(), &device.memory(MemoryKind::PinnedHost)?);
    assert_eq!(outputs[0].to_vec::<u32>()?, [2, 4, 6, 8]);
    assert_eq!(outputs[1].memory(), &device.default_memory());
    assert_eq!(outputs[1].to_vec::<u32>()?, [1, 4, 9, 16]);
    Ok(())
}

#[test]
fn a_stored_module_calls_back_and_a_failure_spoils_only_its_execution() -> Result<()> {
    let bytes = client()?.compile(&StableHlo::new(EXCHANGE))?.serialize()?;
    let client = client()?;
    let options = answering(|sent| match sent {
        [0, ..] => Err("no zeros".into()),
        _ => Ok(sent.iter().rev().copied().collect()),
    });
    // SAFETY: the plugin has just made the code.
    let exchange = unsafe { client.deserialize_executable(&bytes, options) }?;
    assert_eq!(exchange.output_shapes()[0], ValueType::token());
    let run = |values: [u32; 4]| {
        let outputs = exchange.execute(&[&client.zeros::<bool>([0])?, &client.put(values, [4])?]);
        outputs?.outputs[1].to_vec::<u32>()
    };
    assert_eq!(run([1, 2, 3, 4])?, [4, 3, 2, 1]);
    assert_fails(run([0; 4]), CallbackFailed, "no zeros");
    assert_eq!(run([5, 6, 7, 8])?, [8, 7, 6, 5]);
    assert_fails(load(&client, EXCHANGE), InvalidArgument, "channel 1");
    Ok(())
}

#[test]
fn what_cannot_be_compiled_is_named() -> Result<()> {
    let client = client()?;
    assert_fails(load(&client, UNKNOWN_CALL), Unsupported, "no_such_target");
    assert_fails(load(&client, &ADD[..ADD.len() / 2]), Compile, "");
    let replicated = StableHlo::new(ADD).num_replicas(2);
    assert_fails(client.compile(&replicated), Unsupported, "2 replicas");
    Ok(())
}
