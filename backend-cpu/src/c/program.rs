//! Finds the C compiler's program.

use std::env::{self, consts::EXE_SUFFIX};
use std::fs;
use std::path::{self, Path, PathBuf};

/// The compilers to look for if `CC` is not set. Windows often has one of the last two only.
const USUAL: [&str; 3] = ["cc", "gcc", "clang"];

/// The compiler's program and its first arguments. The list is never empty.
pub(super) fn command_line() -> Vec<String> {
    match env::var("CC").ok().filter(|it| !it.trim().is_empty()) {
        Some(setting) => split(setting.trim()),
        None => {
            let found = USUAL.into_iter().find(|it| locate(it).is_some());
            vec![found.unwrap_or(USUAL[0]).to_owned()]
        }
    }
}

/// Splits the value of `CC` at its spaces, unless all of it names a program, as a path in
/// `C:\Program Files` does.
fn split(setting: &str) -> Vec<String> {
    if setting.contains(char::is_whitespace) && locate(setting).is_some() {
        return vec![setting.to_owned()];
    }
    setting.split_whitespace().map(str::to_owned).collect()
}

/// The file that a program's name or path stands for.
fn locate(program: &str) -> Option<PathBuf> {
    let folders = match program.contains(path::is_separator) {
        true => vec![PathBuf::new()],
        false => env::split_paths(&env::var_os("PATH")?).collect(),
    };
    // On Windows, a name may leave out its `.exe`.
    let names = [format!("{program}{EXE_SUFFIX}"), program.to_owned()];
    let in_folder = |folder: &Path| names.iter().map(|it| folder.join(it)).find(|it| it.is_file());
    folders.iter().find_map(|folder| in_folder(folder))
}

/// Describes the file that a program's name stands for by its path, size and time of change, so
/// that replacing the compiler changes the hash.
pub(super) fn identify(program: &str) -> Option<String> {
    let path = locate(program)?;
    let about = fs::metadata(&path).ok()?;
    Some(format!("{:?}", (path.canonicalize().ok()?, about.len(), about.modified().ok())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_with_spaces_is_one_word_and_a_replaced_program_is_noticed() {
        let folder = tempfile::Builder::new().prefix("Program Files").tempdir().unwrap();
        let program = folder.path().join("cc").display().to_string();
        let file = format!("{program}{EXE_SUFFIX}");
        fs::write(&file, "old").unwrap();
        assert_eq!(split(&program), [&*program]);
        assert_eq!(split("ccache  cc -m64"), ["ccache", "cc", "-m64"]);
        let old = identify(&program).unwrap();
        fs::write(&file, "newer").unwrap();
        assert_ne!(identify(&program).unwrap(), old);
    }
}
