//! Settings, and the plan that they shape.
#![cfg(not(ebbtide_loom))]

use ebbtide_gc::{
    CollectorKind, ErrorKind, ReleasePlan, Result, Settings, Temporary, Threshold, parse_size,
};

fn read(variables: &[(&str, &str)]) -> Result<Settings> {
    Settings::from_variables(|name| variables.iter().find(|it| it.0 == name).map(|it| it.1.into()))
}

#[test]
fn sizes_are_read_exactly() {
    let sizes = [("0", 0), (" 64MiB ", 64 << 20), ("1.5 gb", 1_500_000_000), (".5KiB", 512)];
    for (text, bytes) in sizes.into_iter().chain([("18446744073709551615", u64::MAX)]) {
        assert_eq!(parse_size(text).unwrap(), bytes);
    }
    let long = "9".repeat(100);
    for text in ["", ".", "MiB", "-1", "1e3", "1,5GiB", "1.2.3", "NaN", "64M", "20000000TiB", &long]
    {
        assert_eq!(parse_size(text).unwrap_err().kind(), ErrorKind::InvalidSetting, "{text}");
    }
}

#[test]
fn paddles_variables_are_honoured_and_ours_win() {
    assert_eq!(read(&[]).unwrap(), Settings::default());
    let paddle = [
        ("FLAGS_eager_delete_tensor_gb", "0.1"),
        ("FLAGS_fast_eager_deletion_mode", "False"),
        ("FLAGS_memory_fraction_of_eager_deletion", "0.25"),
    ];
    let fields = |it: Settings| (it.threshold, it.fast, it.fraction);
    assert_eq!(fields(read(&paddle).unwrap()), (Threshold::Bytes(107_374_182), false, 0.25));
    let ours =
        [("EBBTIDE_GC_THRESHOLD", "OFF"), ("EBBTIDE_GC_FAST", "1"), ("EBBTIDE_GC_FRACTION", "")];
    assert_eq!(fields(read(&[paddle, ours].concat()).unwrap()), (Threshold::Off, true, 0.25));
    assert_eq!(read(&[("FLAGS_eager_delete_tensor_gb", "-1")]).unwrap().threshold, Threshold::Off);
}

#[test]
fn nonsense_is_an_error_that_names_the_variable() {
    let nonsense = [
        ("EBBTIDE_GC_THRESHOLD", "lots"),
        ("EBBTIDE_GC_FAST", "maybe"),
        ("EBBTIDE_GC_FRACTION", "NaN"),
        ("EBBTIDE_GC_FRACTION", "1.5"),
        ("FLAGS_eager_delete_tensor_gb", "nan"),
        ("FLAGS_eager_delete_tensor_gb", "1e30"),
        ("FLAGS_fast_eager_deletion_mode", "2"),
        ("FLAGS_memory_fraction_of_eager_deletion", "-0.1"),
    ];
    for (name, value) in nonsense {
        let error = read(&[(name, value)]).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidSetting && error.to_string().starts_with(name));
    }
}

#[test]
fn a_collector_is_found_by_its_name() {
    for &kind in CollectorKind::ALL {
        assert_eq!(kind.to_string().parse::<CollectorKind>().unwrap(), kind);
    }
    assert!("fast".parse::<CollectorKind>().unwrap_err().to_string().contains("stream-ordered"));
}

#[test]
fn the_fraction_frees_the_largest_temporaries_early() {
    let temporaries =
        [(10, 0), (60, 1), (30, 2)].map(|(bytes, last_use)| Temporary::new(bytes, last_use));
    let plan = |fraction, threshold, steps| {
        let mut settings = Settings::default();
        settings.fraction = fraction;
        settings.threshold = threshold;
        ReleasePlan::new(steps, &temporaries, &settings).map(|plan| plan.free_after().to_vec())
    };
    let expected = [
        (1.0, [0, 1, 2]),
        (0.61, [9, 1, 2]),
        (0.6, [9, 1, 9]),
        (0.01, [9, 1, 9]),
        (0.0, [9, 9, 9]),
    ];
    for (fraction, expected) in expected {
        assert_eq!(plan(fraction, Threshold::Bytes(0), 10).unwrap(), expected, "{fraction}");
    }
    assert_eq!(plan(1.0, Threshold::Off, 10).unwrap(), [9, 9, 9]);
    assert_eq!(plan(f64::NAN, Threshold::Off, 10).unwrap_err().kind(), ErrorKind::InvalidSetting);
    assert_eq!(plan(1.0, Threshold::Off, 2).unwrap_err().kind(), ErrorKind::InvalidArgument);
}
