//! Tests of the runner, with small programs in place of a bundle's and a folder in place of `/`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::Result;
use tempfile::TempDir;

use super::checks::{self, CHECKS, Check, Need, TOTAL_SECONDS, Work, check};
use super::harness::Harness;
use super::machine::Machine;
use super::report::{Report, Row};
use super::run::{Options, run_on};
use super::{machine, pack};
use crate::shell::{python, run};

const LISTS_A_GPU: &str = r#"echo "$1:0  NVIDIA H100, 80 GiB""#;
const LISTS_SOFTWARE: &str = r#"echo "$1:0  llvmpipe, 2 GiB""#;
const LISTS_NOTHING: &str = r#"echo "$1: there is no driver" >&2"#;

const CUDA: Check = check("cuda", "devices", 10, Work::Devices);
const VULKAN: Check = check("vulkan", "devices", 10, Work::Devices);
const WORKS_ON_BOTH: &[Check] = &[
    CUDA,
    VULKAN,
    check("cuda", "work", 10, Work::Example("work")),
    check("vulkan", "work", 10, Work::Example("work")),
];

/// A machine with an unpacked bundle.
struct Fake {
    root: TempDir,
    options: Options,
    has_chosen_driver: bool,
}

impl Fake {
    /// `devices` is the script that stands for the example of that name.
    fn new(devices: &str) -> Result<Self> {
        let root = tempfile::tempdir()?;
        let options = Options {
            folder: root.path().join("the bundle"),
            out: root.path().join("the results"),
            platform: Vec::new(),
            check: Vec::new(),
            seconds: 120,
            rehearse: false,
        };
        let fake = Self { root, options, has_chosen_driver: false };
        fake.write("the bundle/version", "abc123\n")?;
        fake.program("devices", devices)?;
        fake.program("work", "true")?;
        Ok(fake)
    }

    fn write(&self, path: &str, text: &str) -> Result<PathBuf> {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.with_file_name(""))?;
        fs::write(&path, text)?;
        Ok(path)
    }

    fn program(&self, name: &str, script: &str) -> Result<()> {
        // Another process writes the program. If this one did, a child that another test is just
        // starting could hold the file open, and then it could not be run.
        let source = self.write("script", &format!("#!/bin/sh\n{script}\n"))?;
        let program = self.options.folder.join("bin").join(name);
        run(Command::new("install").arg("-D").arg(source).arg(program))
    }

    fn pci_device(&self, slot: &str, class: &str, vendor: &str) -> Result<()> {
        self.write(&format!("sys/bus/pci/devices/{slot}/class"), &format!("{class}\n"))?;
        self.write(&format!("sys/bus/pci/devices/{slot}/vendor"), &format!("{vendor}\n")).map(drop)
    }

    /// Returns "success" or the error.
    fn run(&self, checks: &[Check]) -> String {
        let _ = fs::remove_dir_all(self.options.folder.join("logs"));
        let machine = Machine { root: self.root.path(), has_chosen_driver: self.has_chosen_driver };
        let result = run_on(machine, checks, &self.options);
        result.map_or_else(|error| format!("{error:#}"), |()| "success".to_owned())
    }

    fn table(&self) -> String {
        fs::read_to_string(self.options.out.join("table.md")).unwrap_or_default()
    }

    /// The last cell of a check's row.
    fn result(&self, platform: &str, check: &str) -> String {
        let table = self.table();
        let row = table.lines().find(|it| it.starts_with(&format!("| {platform} | {check} |")));
        let cell = row.and_then(|it| it.trim_end_matches(" |").rsplit(" | ").next());
        cell.unwrap_or("no row").to_owned()
    }

    /// The text of all the archived logs.
    fn logs(&self) -> String {
        let mut tar = Command::new("tar");
        tar.arg("-xzOf").arg(self.options.out.join("logs.tar.gz"));
        String::from_utf8_lossy(&tar.output().unwrap().stdout).into_owned()
    }
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[track_caller]
fn eventually(what: &str, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "waited in vain until {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let names = fs::read_dir(folder)?.map(|it| Ok(it?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

#[test]
fn the_shares_add_up_and_each_check_gets_its_own_though_all_before_it_hang() {
    let mut later: u32 = CHECKS.iter().map(|it| it.seconds).sum();
    assert_eq!(later, TOTAL_SECONDS);
    let mut left = Duration::from_secs(TOTAL_SECONDS.into());
    for check in CHECKS {
        later -= check.seconds;
        let allowed = checks::allowance(left, check.seconds, later);
        assert_eq!(allowed, Duration::from_secs(check.seconds.into()), "{}", check.name);
        left -= allowed;
    }
    assert_eq!(checks::allowance(Duration::from_secs(90), 10, 20), Duration::from_secs(30));
}

#[test]
fn a_check_that_hangs_is_killed_with_its_children_and_the_next_platform_still_runs() -> Result<()> {
    let mut fake = Fake::new(LISTS_A_GPU)?;
    fake.options.seconds = 8;
    let hangs_on_cuda = r#"[ "$DIGITS_TEST_PLATFORM" = vulkan ] && exec sleep 0.2
        sleep 100 & echo $! >child; echo last words; wait"#;
    fake.program("work", hangs_on_cuda)?;
    assert_eq!(fake.run(WORKS_ON_BOTH), "1 of the checks failed");
    assert_eq!(fake.result("cuda", "work"), "FAILED: it ran out of time");
    assert_eq!(fake.result("vulkan", "work"), "ran");
    assert_has(&fake.table(), &["# Ebbtide at abc123", "    last words"]);
    assert_has(&fake.logs(), &["last words"]);
    assert_eq!(names_in(&fake.options.out)?, ["logs.tar.gz", "table.md"]);
    let child = fs::read_to_string(fake.options.folder.join("child"))?;
    let command_line = format!("/proc/{}/cmdline", child.trim());
    eventually("the child is dead", || fs::read(&command_line).unwrap_or_default().is_empty());
    Ok(())
}

#[test]
fn a_crash_is_named_and_each_panic_is_quoted_however_much_follows_it() -> Result<()> {
    let fake = Fake::new(LISTS_A_GPU)?;
    let script = r#"for word in first second; do
            printf "thread 'x' panicked at a.rs:1:\nthe $word message \377\n" >&2; seq 1000
        done; kill -s SEGV $$"#;
    fake.program("work", script)?;
    assert_eq!(fake.run(WORKS_ON_BOTH), "2 of the checks failed");
    assert_has(&fake.result("cuda", "work"), &["FAILED", "SIGSEGV"]);
    assert_has(&fake.table(), &["the first message", "the second message"]);
    assert!(!fake.table().contains("    500\n"));
    Ok(())
}

#[test]
fn endless_output_and_a_missing_program_fail_only_their_own_checks() -> Result<()> {
    let fake = Fake::new(LISTS_A_GPU)?;
    fake.program("flood", "yes $(seq 100)")?;
    let example = |name| check("cuda", name, 10, Work::Example(name));
    let checks = [CUDA, example("flood"), example("missing"), example("work")];
    assert_eq!(fake.run(&checks), "2 of the checks failed");
    assert_eq!(fake.result("cuda", "flood"), "FAILED: it printed more than 8 MiB");
    assert_has(&fake.result("cuda", "missing"), &["FAILED: could not start"]);
    assert_eq!(fake.result("cuda", "work"), "ran");
    assert!(fake.logs().len() < 9 << 20);
    Ok(())
}

/// What is there during a check is what a runner that is killed then leaves.
#[test]
fn the_table_and_the_logs_are_there_in_the_middle_of_a_check() -> Result<()> {
    let fake = Fake::new(LISTS_A_GPU)?;
    fake.program("work", "echo early message; until [ -e go ]; do sleep 0.05; done")?;
    thread::scope(|scope| {
        let runner = scope.spawn(|| fake.run(WORKS_ON_BOTH));
        eventually("the log is archived", || fake.logs().contains("early message"));
        assert_has(&fake.result("vulkan", "devices"), &["NVIDIA H100"]);
        assert_has(&fake.result("cuda", "work"), &["UNFINISHED"]);
        assert_has(&fake.result("vulkan", "work"), &["UNFINISHED"]);
        fake.write("the bundle/go", "")?;
        assert_eq!(runner.join().unwrap(), "success");
        Ok(())
    })
}

#[test]
fn a_gpu_that_is_present_but_not_reached_is_a_failure_even_in_a_rehearsal() -> Result<()> {
    for (devices, rehearse) in [(LISTS_NOTHING, false), (LISTS_SOFTWARE, true)] {
        let mut fake = Fake::new(devices)?;
        fake.options.rehearse = rehearse;
        fake.write("dev/nvidia3", "")?;
        assert_eq!(fake.run(WORKS_ON_BOTH), "2 of the checks failed");
        let expected = "FAILED: a GPU of NVIDIA is present, but was not reached";
        assert_eq!(fake.result("vulkan", "devices"), expected);
        assert_has(&fake.table(), &["With the bundle's loader"]);
    }
    Ok(())
}

#[test]
fn vulkan_must_reach_a_gpu_that_cuda_has_found_unless_it_is_left_out() -> Result<()> {
    let mut fake = Fake::new(&format!("[ $1 = cuda ] && {LISTS_A_GPU} || {LISTS_SOFTWARE}"))?;
    assert_eq!(fake.run(WORKS_ON_BOTH), "1 of the checks failed");
    assert_eq!(fake.result("vulkan", "work"), "not run: there is no device");
    fake.options.platform = vec!["cuda".to_owned()];
    assert_eq!(fake.run(WORKS_ON_BOTH), "success");
    assert_eq!(fake.result("vulkan", "devices"), "no row");
    Ok(())
}

#[test]
fn a_gpu_of_another_maker_needs_only_vulkan() -> Result<()> {
    let mut fake = Fake::new(&format!("[ $1 = cuda ] && {LISTS_NOTHING} || echo $1:0 Radeon"))?;
    fake.pci_device("gpu", "0x030000", "0x1002")?;
    fake.pci_device("console", "0x030000", "0x1a03")?;
    fake.pci_device("bridge", "0x060400", "0x10de")?;
    fake.write("dev/nvidiactl", "")?;
    assert_eq!(Vec::from_iter(machine::gpu_vendors(fake.root.path())), ["AMD"]);
    assert_eq!(fake.run(WORKS_ON_BOTH), "success");
    assert_eq!(fake.result("cuda", "devices"), "not run: the machine has no GPU for it");
    fake.options.platform = vec!["cuda".to_owned()];
    assert_eq!(fake.run(WORKS_ON_BOTH), "1 of the checks failed");
    Ok(())
}

#[test]
fn with_gpus_of_two_makers_the_untested_one_is_a_failure_until_a_driver_is_chosen() -> Result<()> {
    let mut fake = Fake::new(LISTS_A_GPU)?;
    fake.pci_device("card", "0x030200", "0x10de")?;
    fake.pci_device("chip", "0x030000", "0x8086")?;
    assert_eq!(fake.run(WORKS_ON_BOTH), "1 of the checks failed");
    assert_has(&fake.result("vulkan", "devices"), &["FAILED: GPUs of Intel and NVIDIA"]);
    assert_eq!(fake.result("vulkan", "work"), "ran");
    fake.has_chosen_driver = true;
    assert_eq!(fake.run(WORKS_ON_BOTH), "success");
    Ok(())
}

#[test]
fn no_other_driver_is_tried_in_place_of_one_that_was_chosen() -> Result<()> {
    let only_nvidia = r#"case "${VK_DRIVER_FILES:-}" in *nvidia*) echo $1:0 H100;; esac"#;
    let mut fake = Fake::new(only_nvidia)?;
    fake.options.platform = vec!["vulkan".to_owned()];
    assert_eq!(fake.run(WORKS_ON_BOTH), "success");
    fake.has_chosen_driver = true;
    assert_eq!(fake.run(WORKS_ON_BOTH), "1 of the checks failed");
    Ok(())
}

#[test]
fn software_counts_only_in_a_rehearsal_which_shows_none_of_its_figures() -> Result<()> {
    let checks = [VULKAN, check("vulkan", "work", 10, Work::Figures("work"))];
    let mut fake = Fake::new(LISTS_SOFTWARE)?;
    fake.program("work", "echo figures of a trace: 1.234")?;
    assert_eq!(fake.run(&checks), "this machine has no GPU that Ebbtide can use");
    fake.options.rehearse = true;
    assert_eq!(fake.run(&checks), "success");
    assert_has(&fake.table(), &["| a trace |  | not shown without a GPU |"]);
    fake.program("devices", LISTS_A_GPU)?;
    assert_eq!(fake.run(&checks), "success");
    assert_has(&fake.table(), &["| a trace |  | 1.234 |"]);
    Ok(())
}

#[test]
fn vulkan_gets_a_loader_and_a_manifest_where_they_are_missing_and_its_checks_keep_them()
-> Result<()> {
    let checks = [VULKAN, check("vulkan", "work", 10, Work::Example("work"))];
    let has_loader = r#"echo "$LD_LIBRARY_PATH" | grep -q "^$PWD/lib""#;
    for (driver, setup) in [
        ("", "with the bundle's loader"),
        ("mounted-driver", "icd.d/nvidia_icd.json"),
        ("libGLX_nvidia.so.0", "nvidia_glx_icd.json"),
        ("libEGL_nvidia.so.0", "nvidia_egl_icd.json"),
    ] {
        let mut works = has_loader.to_owned();
        if !driver.is_empty() {
            works += &format!(r#" && grep -qs {driver} "$VK_DRIVER_FILES""#);
            works += r#" && grep -q libEGL_nvidia "$__EGL_VENDOR_LIBRARY_FILENAMES""#;
        }
        let fake = Fake::new(&format!("{works} && {LISTS_A_GPU} || {LISTS_SOFTWARE}"))?;
        fake.write("usr/local/nvidia/share/vulkan/icd.d/nvidia_icd.json", "mounted-driver")?;
        fake.program("work", &works)?;
        assert_eq!(fake.run(&checks), "success", "{}", fake.table());
        assert!(fake.result("vulkan", "devices").ends_with(setup), "{}", fake.table());
    }
    Ok(())
}

#[test]
fn a_benchmark_that_crashes_keeps_the_figures_that_it_has() -> Result<()> {
    let fake = Fake::new(LISTS_A_GPU)?;
    let saves_one_group = r#"for name in ebbtide baseline; do
            folder="$CRITERION_HOME/cuda_launches/$name/new"; mkdir -p "$folder"
            echo '{"median": {"point_estimate": 5}}' >"$folder/estimates.json"
        done"#;
    let checks = [CUDA, check("cuda", "work", 10, Work::Bench("work", &["cuda"]))];
    for (end, result) in [("exit 101", "exit status: 101"), ("", "no result for cuda_")] {
        fake.program("work", &format!("{saves_one_group}; {end}"))?;
        assert_eq!(fake.run(&checks), "1 of the checks failed");
        assert_has(&fake.result("cuda", "work"), &[result]);
        assert_has(&fake.table(), &["5.0 ns against 5.0 ns"]);
    }
    Ok(())
}

#[test]
fn a_check_that_lacks_something_says_so_and_fails_only_if_it_was_asked_for() -> Result<()> {
    let mut fake = Fake::new(LISTS_A_GPU)?;
    let needs = &[Need::PythonModule("no_such"), Need::PythonModule("os"), Need::TwoDevices];
    let checks = [CUDA, check("cuda", "work", 10, Work::Example("work")).needing(needs)];
    assert_eq!(fake.run(&checks), "success");
    let expected = "not run: it needs Python 3.11 or later with no_such and two devices";
    assert_eq!(fake.result("cuda", "work"), expected);
    fake.options.check = vec!["work".to_owned()];
    assert_eq!(fake.run(&checks), "the check work was asked for, but could not run");
    Ok(())
}

#[test]
fn options_choose_checks_and_an_unknown_one_is_refused_with_the_list() {
    let chosen = |platforms: &str, names: &str| {
        let list = |text: &str| text.split_whitespace().map(str::to_owned).collect::<Vec<_>>();
        let name = |check: &Check| format!("{} {}", check.platform, check.name);
        match checks::choose(CHECKS, &list(platforms), &list(names)) {
            Ok(chosen) => chosen.iter().map(name).collect::<Vec<_>>().join(", "),
            Err(error) => error.to_string(),
        }
    };
    assert_eq!(chosen("", "graphs traces"), "cuda devices, cuda graphs, cuda traces");
    assert_eq!(chosen("vulkan", "digits"), "vulkan devices, vulkan digits");
    assert_eq!(chosen("", "devices"), "cuda devices, vulkan devices");
    assert_has(&chosen("vulkan", "graphs"), &["no check \"graphs\"", "vulkan conformance"]);
}

#[test]
fn each_test_of_a_backend_belongs_to_one_check() {
    for (test, expected) in [
        ("conformance::stream_ordered::a_scenario", "conformance"),
        ("a_new_module::a_test", "conformance"),
        ("conformance::immediate::a_scenario", "other-collectors"),
        ("two_gpus::immediate::a_scenario", "two-gpus"),
        ("stand_in::a_cubin_is_refused", "stand-in"),
        ("executables::a_cubin_runs_as_a_cuda_graph", "binaries"),
    ] {
        let owners = CHECKS.iter().filter(|it| it.platform == "cuda" && it.owns(test, CHECKS));
        assert_eq!(owners.map(|it| it.name).collect::<Vec<_>>(), [expected]);
    }
}

/// Tests that go wrong in every way. They run in the order of their names.
const TROUBLED_TESTS: &str = r#"
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    static LOST: AtomicBool = AtomicBool::new(false);
    extern "C" { fn atexit(handler: extern "C" fn()) -> i32; }
    extern "C" fn crash() { std::process::abort() }

    #[test] fn a_survives_a_panic() {
        std::thread::spawn(|| panic!("meant to")).join().unwrap_err();
        print!("no end of line");
    }
    #[test] fn b_panics() { LOST.store(true, SeqCst); panic!("the sum is {}", 3) }
    #[test] fn c_needs_the_device() { assert!(!LOST.load(SeqCst)) }
    #[test] fn d_aborts() { eprintln!("a misuse of the driver"); crash() }
    #[test] fn e_hangs() {
        std::thread::spawn(|| panic!("a worker died")).join().unwrap_err();
        loop { std::thread::park() }
    }
    #[test] fn f_returns_an_error() -> Result<(), &'static str> { Err("out of memory") }
    #[test] fn g_exits_early() { std::process::exit(0) }
    #[test] fn h_crashes_at_exit() { unsafe { atexit(crash) }; }
"#;

#[test]
fn tests_go_on_in_a_new_process_after_one_fails_crashes_or_hangs() -> Result<()> {
    let fake = Fake::new("")?;
    let source = fake.write("troubled.rs", TROUBLED_TESTS)?;
    let program = source.with_extension("");
    run(Command::new("rustc").arg("--test").arg(&source).arg("-o").arg(&program))?;
    let report = |harness: &Harness, names: &[String], processes| -> Result<String> {
        let mut row = Row::new("cuda", "tests");
        row.outcome = harness.run(names, processes)?;
        let report = Report { title: String::new(), out: PathBuf::new(), rows: vec![row] };
        Ok(report.table() + &report.failures())
    };
    let mut harness = Harness {
        program: &|| {
            let mut command = Command::new(&program);
            command.current_dir(fake.root.path()).env("RUST_BACKTRACE", "0");
            command
        },
        log: &source.with_extension("txt"),
        deadline: Instant::now() + Duration::from_secs(120),
        test_limit: Duration::from_secs(3),
    };
    let names = harness.list()?;
    for processes in [1, 3] {
        let text = report(&harness, &names, processes)?;
        assert_has(&text, &["FAILED: 3 of 8 passed |", "b_panics: it failed", "the sum is 3"]);
        assert_has(&text, &["d_aborts: it ended with signal: 6", "a misuse of the driver"]);
        assert_has(&text, &["e_hangs: it hung for 3s", "a worker died", "out of memory"]);
        assert_has(&text, &["g_exits_early: it ended", "outside any test: it ended with signal"]);
        assert!(!text.contains("meant to") && !text.contains("c_needs_the_device"), "{text}");
    }
    assert_has(&report(&harness, &names[..1], 4)?, &["| 1 of 1 passed |"]);
    assert_has(&report(&harness, &["absent".to_owned()], 1)?, &["FAILED: 0 of 1 passed"]);
    assert!(harness.run(&[], 1).is_err());

    harness.deadline = Instant::now() + Duration::from_secs(2);
    let text = report(&harness, &names[4..], 1)?;
    assert_has(&text, &["0 of 4 passed, and 3 were not reached", "e_hangs: it ran out of time"]);
    Ok(())
}

#[test]
fn the_script_unpacks_with_or_without_xz_passes_its_arguments_on_and_leaves_nothing() -> Result<()>
{
    let fake = Fake::new("")?;
    let root = fake.root.path();
    fake.program("xtask", r#"echo "$1,$3,$4,$PWD"; test -f "$2/version" && exit 7"#)?;
    pack(&fake.options.folder, &root.join("packed bundle"))?;
    assert_eq!(names_in(&root.join("packed bundle"))?, ["files.tar.xz", "run.sh"]);

    let few_tools = root.join("tools");
    let scratch = root.join("scratch");
    fs::create_dir(&few_tools)?;
    fs::create_dir(&scratch)?;
    let link_tools = "for it in dirname mktemp rm; do ln -s $(command -v $it) .; done";
    run(Command::new("sh").args(["-c", link_tools]).current_dir(&few_tools))?;
    let interpreter = python().args(["-c", "import sys; print(sys.executable)"]).output()?.stdout;
    for path in [std::env::var_os("PATH").unwrap_or_default(), few_tools.into()] {
        let mut script = Command::new("/bin/sh");
        script.args(["packed bundle/run.sh", "--out", "my results"]).current_dir(root);
        script.env("PATH", path).env("TMPDIR", &scratch);
        let output = script.env("PYTHON", str::from_utf8(&interpreter)?.trim()).output()?;
        assert_eq!(output.status.code(), Some(7), "{output:?}");
        let expected = format!("run-bundle,--out,my results,{}\n", root.display());
        assert_eq!(str::from_utf8(&output.stdout)?, expected);
        assert_eq!(names_in(&scratch)?, [""; 0]);
    }
    Ok(())
}
