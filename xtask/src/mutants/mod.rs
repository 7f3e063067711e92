//! Shows that the models can fail: each planted fault must compile, and make its model fail.
//! The loom suite shows that they pass without it.

mod backend_cpu;
mod backend_cuda;
mod backend_pjrt;
mod engine;
mod facade;
mod gc;
mod refmgr;
mod runtime_core;

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};

use crate::shell::{loom, root, target};
use crate::suites::MODELLED;

struct Mutant {
    name: &'static str,
    file: &'static str,
    /// Each text must occur exactly once, and is replaced.
    edits: &'static [(&'static str, &'static str)],
    /// The package whose model must fail, without its prefix.
    package: &'static str,
    model: &'static str,
    /// What the failure must say, so that a model which breaks for another reason does not count.
    symptom: &'static str,
}

fn all() -> impl Iterator<Item = &'static Mutant> {
    let lists = [
        backend_cpu::MUTANTS,
        backend_cuda::MUTANTS,
        backend_pjrt::MUTANTS,
        engine::MUTANTS,
        facade::MUTANTS,
        gc::MUTANTS,
        refmgr::MUTANTS,
        runtime_core::MUTANTS,
    ];
    lists.into_iter().flatten()
}

/// A model's name without its module, or without the collector that it is a variant for.
fn family(model: &str) -> Option<&str> {
    model.split("::").max_by_key(|part| part.len())
}

/// Fails if a package has a model that no fault is planted for.
fn check_every_model_has_one(tree: &Path) -> Result<()> {
    for package in MODELLED.split_whitespace().filter(|&word| word != "-p") {
        let listed = loom_tests(package, tree).args(["--", "--list"]).output()?;
        ensure!(listed.status.success(), "the models of {package} could not be listed");
        for model in
            str::from_utf8(&listed.stdout)?.lines().filter_map(|it| it.strip_suffix(": test"))
        {
            let is_for_it =
                |it: &Mutant| package.ends_with(it.package) && family(it.model) == family(model);
            ensure!(all().any(is_for_it), "the model {model} of {package} has no mutant");
        }
    }
    Ok(())
}

fn loom_tests(package: &str, tree: &Path) -> Command {
    let mut command = loom(&format!("test -p {package} --test loom"), tree);
    // A model finds its fault within a few schedules, so building takes most of the time, and is
    // not optimised.
    command.env("CARGO_PROFILE_LOOM_OPT_LEVEL", "0").env("CARGO_INCREMENTAL", "1");
    // With many units, a planted fault rebuilds only a small part of its crate.
    command.env("CARGO_PROFILE_LOOM_CODEGEN_UNITS", "256");
    command
}

/// Makes `to` a copy of `from`, touching only what differs, so that cargo rebuilds only that.
fn mirror(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(to)? {
        let entry = entry?;
        if !from.join(entry.file_name()).exists() {
            fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()))?;
        }
    }
    for entry in fs::read_dir(from)? {
        let (name, source) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        if name == "target" || source == target() || name.to_string_lossy().starts_with('.') {
            continue;
        } else if source.is_dir() {
            mirror(&source, &to.join(name))?;
        } else {
            let contents = fs::read(&source)?;
            if fs::read(to.join(&name)).ok().as_ref() != Some(&contents) {
                fs::write(to.join(name), contents)?;
            }
        }
    }
    Ok(())
}

impl Mutant {
    fn test(&self, tree: &Path, args: &[&str]) -> Result<(Output, String)> {
        let mut command = loom_tests(&format!("ebbtide-{}", self.package), tree);
        let output = command.args(args).env("RUST_BACKTRACE", "0").output()?;
        let log =
            String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
        Ok((output, log))
    }

    /// Plants the fault in `tree`, requires its model to fail, and returns the model's message.
    fn kill(&self, tree: &Path) -> Result<String> {
        let path = tree.join(self.file);
        let original = fs::read_to_string(&path)?;
        let mut mutated = original.clone();
        for (old, new) in self.edits {
            let count = mutated.matches(old).count();
            ensure!(count == 1, "{old:?} occurs {count} times in {}, not once", self.file);
            mutated = mutated.replace(old, new);
        }
        fs::write(&path, mutated)?;
        let outcome = self.test(tree, &["--no-run"]).and_then(|(built, log)| {
            ensure!(built.status.success(), "it does not compile:\n{log}");
            self.test(tree, &["--", "--exact", self.model, "--nocapture"])
        });
        fs::write(&path, original)?;

        let (output, log) = outcome?;
        ensure!(!output.status.success(), "it survives {}", self.model);
        let complaint = log.lines().skip_while(|line| !line.contains("panicked at")).nth(1);
        let complaint = complaint.with_context(|| format!("the model did not panic:\n{log}"))?;
        ensure!(
            complaint.contains(self.symptom),
            "the model fails for another reason: {complaint}"
        );
        Ok(complaint.chars().take(90).collect())
    }
}

pub(crate) fn check(filter: &str) -> Result<()> {
    let chosen: Vec<_> = all().filter(|mutant| mutant.name.contains(filter)).collect();
    ensure!(!chosen.is_empty(), "no mutant has {filter:?} in its name");
    let tree = target().join("mutants");
    mirror(&root(), &tree)?;
    if filter.is_empty() {
        check_every_model_has_one(&tree)?;
    }
    let mut missed = 0;
    for mutant in &chosen {
        match mutant.kill(&tree) {
            Ok(complaint) => {
                println!("caught  {}\n        {}: {complaint}", mutant.name, mutant.model)
            }
            Err(error) => {
                missed += 1;
                println!("MISSED  {}\n        {error:#}", mutant.name);
            }
        }
    }
    println!("mutants: {} passed, {missed} failed", chosen.len() - missed);
    ensure!(missed == 0, "{missed} of the mutants were not caught");
    Ok(())
}
