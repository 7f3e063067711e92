//! The program as a user runs it, on the CPU.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Output};
use std::{fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::FILES;
use crate::reference::cases;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";

/// A temporary folder of the model's files, which a test can replace with damaged ones.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let files =
            [(CONFIG, &FILES.config), (TOKENIZER, &FILES.tokenizer), (WEIGHTS, &FILES.weights)];
        for (name, from) in files {
            let from = from.canonicalize().unwrap();
            let to = folder.path().join(name);
            fs::hard_link(&from, &to).or_else(|_| fs::copy(&from, &to).map(drop)).unwrap();
        }
        Self(folder)
    }

    fn without(self, name: &str) -> Self {
        fs::remove_file(self.0.path().join(name)).unwrap();
        self
    }

    fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        // The old file is removed first, since it may be a link into the hub's cache.
        let folder = self.without(name);
        fs::write(folder.0.path().join(name), content).unwrap();
        folder
    }

    fn setting(self, name: &str, field: &str, value: Value) -> Self {
        let mut all: Value =
            serde_json::from_slice(&fs::read(self.0.path().join(name)).unwrap()).unwrap();
        all[field] = value;
        self.with(name, all.to_string())
    }

    fn run(&self, arguments: &[&str]) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpt2"));
        command.args(["--platform", "cpu", "--folder"]).arg(self.0.path());
        command.args(arguments).output().unwrap()
    }

    /// Runs the program on a file of prompts that has this text.
    fn serve(&self, text: &str, arguments: &[&str]) -> Output {
        let path = self.0.path().join("prompts.txt");
        fs::write(&path, text).unwrap();
        self.run(&[&["--prompts", path.to_str().unwrap()], arguments].concat())
    }

    #[track_caller]
    fn refuses(&self, arguments: &[&str], words: &[&str]) {
        let output = self.run(arguments);
        let error = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &[][..]), "{error}");
        assert!(words.iter().all(|it| error.contains(it)), "{words:?} are not all in: {error}");
    }
}

fn json_lines(output: &Output) -> Vec<Value> {
    output.stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

fn start(path: &Path, bytes: u64) -> Vec<u8> {
    let mut start = Vec::new();
    fs::File::open(path).unwrap().take(bytes).read_to_end(&mut start).unwrap();
    start
}

#[test]
fn it_prints_the_text_and_figures_even_from_files_that_other_tools_saved() {
    let config = format!("\u{feff}{}", fs::read_to_string(&FILES.config).unwrap());
    let utf16: Vec<u8> = config.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let cut =
        json!({"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0});
    let folder = Folder::new().with(CONFIG, utf16).setting(TOKENIZER, "truncation", cut);
    let [_, case, _] = cases();
    let count = case.count.to_string();
    let output = folder.run(&["--prompt", &case.prompt, "--tokens", &count]);
    let figures = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{figures}");
    assert_eq!(String::from_utf8_lossy(&output.stdout), case.text + "\n");
    for words in ["tokens per second", "reserved over", "spilling: 0 B moved out"] {
        assert!(figures.contains(words), "{figures}");
    }
}

#[test]
fn the_lines_of_a_file_are_served_together_and_compared_with_one_at_a_time() {
    let [sea, _, ending] = cases();
    let file = format!("\u{feff}{}\r\n\r\n{}\r\n", sea.prompt, ending.prompt);
    let output = Folder::new().serve(&file, &["--tokens", "16", "--compare"]);
    let figures = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{figures}");
    // The second prompt reaches the end-of-text token, and so is printed first.
    let wanted = [json!({"line": 3, "text": ending.text}), json!({"line": 1, "text": sea.text})];
    assert_eq!(json_lines(&output), wanted);
    for words in ["of 8: 19 new tokens in 16 steps", "of 1: 19 new tokens in 19 steps", "as fast"] {
        assert!(figures.contains(words), "{figures}");
    }
}

#[test]
fn lines_that_cannot_be_served_are_named_and_the_others_are_served() {
    let [case, ..] = cases();
    let file = [" sea".repeat(1024), case.prompt.clone(), " sea".repeat(20)].join("\n");
    let folder = Folder::new();
    let output = folder.serve(&file, &["--tokens", "1", "--pages", "1"]);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{errors}");
    assert_eq!(json_lines(&output), [json!({"line": 2, "text": case.prompt + " it"})]);
    for words in ["line 1: the prompt has 1024", "line 3: the prompt's 20", "2 of 3 prompts"] {
        assert!(errors.contains(words), "{errors}");
    }
    folder.refuses(&["--prompts", "absent.txt"], &["cannot load absent.txt"]);
    assert!(String::from_utf8_lossy(&folder.serve("\n", &[]).stderr).contains("has no prompt"));
}

#[test]
fn a_missing_cut_or_foreign_file_is_named() {
    for (name, whole) in
        [(CONFIG, &FILES.config), (TOKENIZER, &FILES.tokenizer), (WEIGHTS, &FILES.weights)]
    {
        let half = start(whole, (fs::metadata(whole).unwrap().len() / 2).min(1 << 16));
        Folder::new().without(name).refuses(&[], &["cannot load", name]);
        Folder::new().with(name, half).refuses(&[], &[name, "not a whole"]);
        Folder::new().with(name, "<html>").refuses(&[], &[name, "not a whole"]);
    }
    let pointer = "version https://git-lfs.github.com/spec/v1\n";
    Folder::new().with(WEIGHTS, pointer).refuses(&[], &[WEIGHTS, "git lfs pull"]);
    Folder::new().with(CONFIG, vec![b' '; 2 << 20]).refuses(&[], &["the limit is 1.00 MiB"]);
}

#[test]
fn settings_that_are_wrong_or_of_another_model_are_refused() {
    for (field, value, words) in [
        ("model_type", json!("llama"), "only \"gpt2\" is supported"),
        ("activation_function", json!("relu"), "only \"gelu_new\" is supported"),
        ("n_embd", json!(null), "it has no `n_embd`"),
        ("n_embd", json!("768"), "`n_embd` is wrong"),
        ("n_head", json!(0), "`n_head` is 0"),
        ("n_head", json!(7), "not a multiple of `n_head` (7)"),
        ("n_inner", json!(3070), "multiples of 4"),
        ("layer_norm_epsilon", json!(-1), "between 0 and 1"),
        ("vocab_size", json!(32000), "it has 50257 tokens"),
        ("n_embd", json!(1200), "has shape [50257, 768], but config.json calls for [50257, 1200]"),
        ("n_layer", json!(5), "more layers than the 5"),
        ("n_layer", json!(7), "no `transformer.h.6.ln_1.weight`"),
    ] {
        Folder::new().setting(CONFIG, field, value).refuses(&[], &[words]);
    }
}

#[test]
fn weights_that_are_not_numbers_give_an_error_and_no_text() {
    let mut weights = fs::read(&FILES.weights).unwrap();
    let middle = weights.len() / 4 * 3;
    weights[middle..middle + 8].fill(0xff);
    Folder::new().with(WEIGHTS, weights).refuses(&[], &["NaN", "damaged"]);
}

#[test]
fn a_request_that_is_empty_or_past_the_context_is_refused() {
    let folder = Folder::new();
    folder.refuses(&["--prompt", ""], &["the prompt is empty"]);
    folder.refuses(&["--tokens", "0"], &["at least 1"]);
    folder.refuses(&["--prompt", &" sea".repeat(1024)], &["1024 tokens", "no room"]);
    folder.refuses(&["--prompt", &" sea".repeat(1000), "--tokens", "25"], &["at most 24"]);
}

#[test]
fn too_little_memory_asks_for_the_option_that_makes_it_run() {
    let folder = Folder::new();
    let arguments = ["--tokens", "1", "--memory-limit", "156MiB", "--spill"];
    folder.refuses(&arguments[..4], &["156.00 MiB", "pass --spill"]);
    assert_eq!(folder.run(&arguments).stdout, b"The best thing about the sea is that it\n");
}

#[test]
fn a_download_that_breaks_off_is_an_error_and_is_not_cached() {
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", hub.local_addr().unwrap());
    thread::spawn(move || {
        for connection in hub.incoming() {
            let mut connection = connection.unwrap();
            BufReader::new(&connection).lines().find(|it| it.as_ref().unwrap().is_empty());
            connection.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 762\r\n\r\n{").unwrap();
        }
    });
    let home = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpt2"));
    command.args(["--platform", "cpu"]).env("HF_HOME", home.path()).env("HF_ENDPOINT", endpoint);
    // The second run asks for the same file again.
    for _ in 0..2 {
        let error =
            String::from_utf8(command.env("NO_PROXY", "*").output().unwrap().stderr).unwrap();
        assert!(error.contains("cannot download") && error.contains("/config.json to"), "{error}");
    }
}
