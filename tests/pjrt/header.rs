//! Our declarations of the C API, against the header that comes with the plugin.

use std::fmt::Write;
use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use ebbtide_backend_pjrt::sys;

use crate::support::plugin_path;

/// Runs the C compiler on `source`, with the plugin's header in reach.
pub(crate) fn cc(source: &str, arguments: &[&str], folder: &Path) -> Output {
    fs::write(folder.join("source.c"), source).unwrap();
    let compiler = env::var("CC").unwrap_or("cc".to_owned());
    let mut words = compiler.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or("cc"));
    command.args(words).arg("-I").arg(plugin_path("xla-cpu").with_file_name("include"));
    command.arg("source.c").args(arguments).current_dir(folder).output().unwrap()
}

/// The compiler's complaints about equations that do not hold.
fn disproved(equations: &[(String, usize)]) -> String {
    let mut source = "#include <pjrt_c_api.h>\n".to_owned();
    for (theirs, ours) in equations {
        writeln!(source, "_Static_assert({theirs} == {ours}, \"{theirs} is not {ours}\");")
            .unwrap();
    }
    let output = cc(&source, &["-fsyntax-only", "-w"], tempfile::tempdir().unwrap().path());
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn every_struct_and_function_lies_where_the_header_says() {
    let mut equations =
        vec![("offsetof(PJRT_Api, PJRT_Error_Destroy)".to_owned(), size_of::<sys::Api>())];
    for (name, slot) in sys::SLOTS {
        let offset = size_of::<sys::Api>() + slot * size_of::<usize>();
        equations.push((format!("offsetof(PJRT_Api, {name})"), offset));
    }
    for (name, size, fields) in [sys::PLAIN, sys::SIZED, sys::ARGUMENTS].concat() {
        equations.push((format!("sizeof({name})"), size));
        for (field, offset, size) in fields {
            let field = field.trim_start_matches("r#");
            equations.push((format!("offsetof({name}, {field})"), *offset));
            equations.push((format!("sizeof((({name}*)0)->{field})"), *size));
        }
    }
    assert_eq!(disproved(&equations), "");
    assert!(disproved(&[("sizeof(PJRT_Chunk)".to_owned(), 1)]).contains("is not 1"));
}
