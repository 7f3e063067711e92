//! What the tests share.

use std::fmt::Debug;
use std::fs;
use std::path::PathBuf;

use ebbtide_stablehlo::{ErrorKind, Module, Op, Operation, Result};

/// The fixtures that `read` accepts. Together they have every variant of `Op` but `Unknown`.
pub(crate) const SUPPORTED: [&str; 12] = [
    "constants",
    "control",
    "elementwise",
    "linear",
    "manual",
    "movement",
    "newest",
    "pinned",
    "rare",
    "reductions",
    "sharded",
    "step",
];

fn folder() -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests", "fixtures"].iter().collect()
}

pub(crate) fn fixture(name: &str) -> Vec<u8> {
    fs::read(folder().join(format!("{name}.mlirbc"))).unwrap()
}

/// Every fixture, valid or not, in the order of their names.
pub(crate) fn all_fixtures() -> Vec<Vec<u8>> {
    let mut paths: Vec<_> = fs::read_dir(folder()).unwrap().map(|it| it.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|it| it == "mlirbc"));
    paths.sort();
    assert!(paths.len() > SUPPORTED.len());
    paths.iter().map(|path| fs::read(path).unwrap()).collect()
}

pub(crate) fn module(name: &str) -> Module {
    ebbtide_stablehlo::read(&fixture(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// The first operation with this name, among those that are directly in a function's body.
pub(crate) fn operation<'a>(module: &'a mut Module, name: &str) -> &'a mut Operation {
    let mut all = module.functions.iter_mut().flat_map(|it| &mut it.body.operations);
    all.find(|it| it.op.name() == name).unwrap_or_else(|| panic!("there is no {name}"))
}

/// The first op with this name in a fixture.
pub(crate) fn op(fixture: &str, name: &str) -> Op {
    operation(&mut module(fixture), name).op.clone()
}

/// The bytes with the one place that has `old` changed to `new`, which is as long.
pub(crate) fn replaced(bytes: &[u8], old: &str, new: &str) -> Vec<u8> {
    let at = bytes.windows(old.len()).position(|it| it == old.as_bytes()).unwrap();
    let mut bytes = bytes.to_vec();
    bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
    bytes
}

#[track_caller]
pub(crate) fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, text: &str) {
    let error = outcome.map(drop).expect_err(text);
    assert!(
        error.kind() == kind && error.to_string().contains(text),
        "{:?}: {error}",
        error.kind()
    );
}

/// Asserts that an expression matches a pattern, and shows it if it does not.
macro_rules! assert_is {
    ($value:expr, $pattern:pat $(if $guard:expr)?) => {
        match &$value {
            $pattern $(if $guard)? => {}
            other => panic!("{other:?}"),
        }
    };
}
pub(crate) use assert_is;
