//! Tests that a module at a limit is read, and that one past it is refused. They run on the 2 MiB
//! stack of a test's thread.

use ebbtide_stablehlo::ErrorKind::{LimitExceeded, Unsupported};
use ebbtide_stablehlo::{check, decode, read};

use crate::damage::survives;
use crate::support::assert_fails;
use crate::writer::{EMPTY_LIST, File, I64, Operation, TOKEN, nest, nothing};

/// A module whose one function has a parameter with the type and the attribute that `make` adds.
fn with_parameter(make: impl FnOnce(&mut File) -> (u64, Option<u64>)) -> Vec<u8> {
    let mut file = File::new();
    let parameter = make(&mut file);
    file.function("main", Some(parameter), &[]);
    file.finish()
}

/// Tuples of `width` equal elements, `depth` deep.
fn tuples(depth: usize, width: usize) -> Vec<u8> {
    with_parameter(|file| ((0..depth).fold(TOKEN, |ty, _| file.tuple(&vec![ty; width])), None))
}

/// Lists of `width` equal elements, `depth` deep.
fn lists(depth: usize, width: usize) -> Vec<u8> {
    with_parameter(|file| {
        (TOKEN, Some((0..depth).fold(EMPTY_LIST, |list, _| file.array(&vec![list; width]))))
    })
}

/// A chain of `depth` calls, in which each function calls the next `width` times.
fn calls(depth: usize, width: usize, innermost: &[Operation]) -> Vec<u8> {
    let mut file = File::new();
    for index in 0..depth {
        let call = file.call(&format!("f{}", index + 1));
        file.function(&format!("f{index}"), None, &vec![call; width]);
    }
    file.function(&format!("f{depth}"), None, innermost);
    file.finish()
}

fn nested(depth: usize) -> [Operation; 1] {
    [(0..depth).fold(nothing(), |inner, _| nest(&[inner]))]
}

#[test]
fn regions_and_calls_together_nest_200_deep() {
    read(&calls(200, 1, &[])).unwrap();
    for bytes in [calls(0, 1, &nested(200)), calls(100, 1, &nested(100))] {
        check(&bytes).unwrap();
        survives(&bytes);
    }
    let too_deep = [
        calls(201, 1, &[]),
        calls(20_000, 1, &[]),
        calls(0, 1, &nested(201)),
        calls(0, 1, &nested(5_000)),
        calls(100, 1, &nested(101)),
    ];
    for bytes in too_deep {
        assert_fails(check(&bytes), LimitExceeded, "nest more than 200 deep");
    }
}

#[test]
fn a_chain_of_calls_is_measured_even_if_its_callees_come_first() {
    let mut file = File::new();
    file.function("f0", None, &[]);
    for index in 0..201 {
        let call = file.call(&format!("f{index}"));
        file.function(&format!("f{}", index + 1), None, &[call]);
    }
    assert_fails(read(&file.finish()), LimitExceeded, "nest more than 200 deep");
}

#[test]
fn types_and_attributes_nest_200_deep() {
    // The function's type and the parameter's dictionary are one level each.
    for bytes in [tuples(198, 1), lists(199, 1)] {
        read(&bytes).unwrap();
        survives(&bytes);
    }
    let own_element = with_parameter(|file| (file.tuple(&[file.next_type()]), None));
    let own_entry = with_parameter(|file| (TOKEN, Some(file.array(&[file.next_attribute()]))));
    for bytes in [tuples(201, 1), tuples(20_000, 1), lists(201, 1), own_element, own_entry] {
        assert_fails(check(&bytes), LimitExceeded, "nest more than 200 deep");
    }
}

#[test]
fn a_location_that_contains_itself_is_unknown() {
    let mut file = File::new();
    file.make_locations_circular();
    file.function("main", None, &[]);
    assert!(!read(&file.finish()).unwrap().functions[0].location.is_known());
}

#[test]
fn a_small_file_cannot_stand_for_a_huge_module() {
    let reversing = |axes, times| {
        let mut file = File::new();
        let ty = file.tensor(&[2], I64);
        let reverse = file.reverse(axes, ty);
        file.function("main", Some((ty, None)), &vec![reverse; times]);
        file.finish()
    };
    for bytes in [tuples(10, 2), lists(10, 2), reversing(1, 1_000)] {
        read(&bytes).unwrap();
    }
    for bytes in [tuples(100, 2), lists(100, 2), reversing(1 << 50, 1), reversing(1 << 16, 1_000)] {
        assert_fails(decode(&bytes), LimitExceeded, "expand to more than");
        survives(&bytes);
        // Another compiler has no such limit.
        check(&bytes).unwrap();
    }
}

#[test]
fn calls_may_not_inline_to_a_huge_function() {
    read(&calls(23, 2, &[])).unwrap();
    for depth in [24, 190] {
        let bytes = calls(depth, 2, &[]);
        assert_fails(read(&bytes), LimitExceeded, "with its calls inlined, @f0 has more than");
        check(&bytes).unwrap();
    }
}

#[test]
fn the_number_of_operations_is_limited() {
    let bytes = calls(0, 1, &vec![nothing(); 1 << 21]);
    assert_fails(decode(&bytes), LimitExceeded, "more than 2097152 operations");
}

#[test]
fn a_tensors_rank_and_size_are_limited() {
    let tensor = |dims: &[u64]| with_parameter(|file| (file.tensor(dims, I64), None));
    read(&tensor(&[1; 64])).unwrap();
    assert_fails(read(&tensor(&[1; 65])), Unsupported, "65 dimensions");
    read(&tensor(&[1 << 29, 1 << 29])).unwrap();
    for dims in [[1 << 30, 1 << 29, 1], [1 << 40, 1 << 40, 0]] {
        assert_fails(check(&tensor(&dims)), LimitExceeded, "overflows");
    }
}
