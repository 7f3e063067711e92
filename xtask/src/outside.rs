//! Each library as a user gets it: alone, in a project outside the checkout.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::cuda::StandIn;
use crate::lint::FEATURES;
use crate::mpi;
use crate::pjrt::XlaCpu;
use crate::shell::{LIBRARIES, cargo, root, run, run_tests, target};
use crate::vulkan::Lavapipe;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A project that depends on Ebbtide's crates through `source`, a field of a dependency.
struct Project<'a> {
    folder: &'a Path,
    source: String,
    patches: String,
}

impl Project<'_> {
    fn cargo(&self, words: &str) -> Command {
        let mut command = cargo(words);
        command.current_dir(self.folder).env("CARGO_TARGET_DIR", target().join("outside"));
        command
    }

    /// Makes it a library with these dependencies, and `page` as its documentation.
    fn write(&self, dependencies: &[String], page: &str) -> Result<()> {
        let dependencies = dependencies.join("\n");
        let patches = &self.patches;
        let manifest = format!(
            "[package]\nname = 'trial'\nedition = '2024'\n[profile.dev]\ndebug = false\n\
             [lints.rust]\nunexpected_cfgs = 'allow'\n[dependencies]\n{dependencies}\n{patches}"
        );
        fs::create_dir_all(self.folder.join("src"))?;
        fs::write(self.folder.join("Cargo.toml"), manifest)?;
        fs::write(self.folder.join("src/page.md"), page)?;
        Ok(fs::write(self.folder.join("src/lib.rs"), "#![doc = include_str!(\"page.md\")]")?)
    }

    /// Builds the package at `files` alone, and runs its README's snippets and the example named there.
    fn try_library(&self, package: &Value, files: &Path, drivers: &Drivers) -> Result<()> {
        let name = package["name"].as_str().context("a package has no name")?;
        let readme = fs::read_to_string(files.join("README.md"))?;
        let own = self.ours(name, "");
        self.write(std::slice::from_ref(&own), &readme)?;
        run(&mut self.cargo("build --quiet --lib"))?;
        // A snippet may read a sample that comes with its package.
        if readme.contains("\"tests/fixtures/") {
            run(Command::new("cp").arg("-R").arg(files.join("tests")).arg(self.folder))?;
        }
        if readme.contains("```rust") {
            run_tests(&mut self.cargo("test --quiet --doc"))?;
        }

        // The README may also name the examples of other packages.
        let is_in_name = |it: char| it.is_alphanumeric() || it == '_';
        let named = readme.split("--example ").skip(1);
        let mut named = named.filter_map(|rest| rest.split(|it| !is_in_name(it)).next());
        let with_file = |example| {
            let main = [format!("examples/{example}.rs"), format!("examples/{example}/main.rs")];
            Some((example, main.iter().map(|it| files.join(it)).find(|it| it.exists())?))
        };
        let (example, main) =
            named.find_map(with_file).context("its README names none of its examples")?;
        // The example gets those of the package's own dependencies that it names.
        let mut code = fs::read_to_string(&main)?;
        let mut dependencies = vec![own];
        if main.ends_with("main.rs") {
            for entry in fs::read_dir(main.with_file_name(""))? {
                code += &fs::read_to_string(entry?.path()).unwrap_or_default();
            }
        }
        for it in package["dependencies"].as_array().into_iter().flatten() {
            let other = it["name"].as_str().unwrap_or_default();
            if code.contains(&format!("{}::", other.replace('-', "_"))) && it["optional"] == false {
                let version = &it["req"];
                let features = &it["features"];
                dependencies.push(match other.starts_with("ebbtide") {
                    true => self.ours(other, ""),
                    false => format!(
                        "{other} = {{ version = {version}, features = {features}, default-features = {} }}",
                        it["uses_default_features"]
                    ),
                });
            }
        }
        // A package may name a crate twice, with more features for its tests.
        dependencies.sort();
        dependencies.dedup();
        dependencies.push(format!("[[bin]]\nname = 'example'\npath = {}", json!(main)));
        self.write(&dependencies, "")?;
        run(&mut self.cargo("build --quiet --bin example"))?;
        let mut program = crate::shell::scrubbed(target().join("outside/debug/example"));
        match name {
            "ebbtide-backend-cuda" => drivers.cuda.provide(&mut program),
            "ebbtide-backend-vulkan" => drivers.vulkan.provide(&mut program),
            "ebbtide-backend-pjrt" | "ebbtide-pjrt-sys" => program.arg(&drivers.plugin.0),
            _ => &mut program,
        };
        run(program.stdout(Stdio::null()))?;
        println!("{name} builds alone, and its example {example} runs");
        Ok(())
    }

    fn ours(&self, name: &str, more: &str) -> String {
        format!("{name} = {{ {}{more} }}", self.source)
    }

    fn try_features(&self) -> Result<()> {
        for feature in FEATURES.into_iter().chain(["mpi"]) {
            let only = format!(", default-features = false, features = ['{feature}']");
            self.write(&[self.ours("ebbtide", &only)], "")?;
            run(&mut self.cargo("build --quiet --lib"))?;
            println!("ebbtide builds with {feature} alone");
        }
        Ok(())
    }
}

struct Drivers {
    cuda: StandIn,
    vulkan: Lavapipe,
    plugin: XlaCpu,
}

pub(crate) fn check() -> Result<()> {
    ensure!(mpi::is_present(), "this needs MPI: {}", mpi::REMEDY);
    let drivers = Drivers {
        cuda: StandIn::install()?.context(crate::cuda::REMEDY)?,
        vulkan: Lavapipe::install()?.context(crate::vulkan::REMEDY)?,
        plugin: XlaCpu::install()?.context(crate::pjrt::REMEDY)?,
    };
    let metadata = cargo("metadata --no-deps --format-version 1").output()?.stdout;
    let metadata: Value = serde_json::from_slice(&metadata)?;
    run(cargo("package --quiet --no-verify").args(LIBRARIES.iter().flat_map(|it| ["-p", it])))?;

    let outside = env::temp_dir().join(format!("ebbtide-trial-{}", std::process::id()));
    fs::create_dir_all(&outside)?;
    let unpacked = |name: &str| outside.join(format!("{name}-{VERSION}"));
    let mut patches = "[patch.crates-io]\n".to_owned();
    for name in LIBRARIES {
        let archive = target().join(format!("package/{name}-{VERSION}.crate"));
        run(Command::new("tar").arg("-xzf").arg(archive).current_dir(&outside))?;
        patches += &format!("{name} = {{ path = {} }}\n", json!(unpacked(name)));
    }
    let ways = [
        ("from its package", format!("version = '{VERSION}'"), patches),
        (
            "by git URL",
            format!("git = {}", json!(format!("file://{}", root().display()))),
            String::new(),
        ),
    ];
    for (way, source, patches) in ways {
        println!("== each crate {way}");
        let project = Project { folder: &outside.join(way.replace(' ', "-")), source, patches };
        for package in metadata["packages"].as_array().into_iter().flatten() {
            if let Some(name) = LIBRARIES.into_iter().find(|name| package["name"] == *name) {
                project.try_library(package, &unpacked(name), &drivers).context(name)?;
            }
        }
        project.try_features()?;
    }
    Ok(fs::remove_dir_all(outside)?)
}
