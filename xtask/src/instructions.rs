//! Counts the instructions of the hot paths with callgrind. Unlike times, the counts repeat.

use std::path::Path;
use std::process::Stdio;
use std::{fs, iter};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::shell::{cargo, export, root, run, scrubbed, target};

/// How much a piece of work may gain over an earlier commit.
const TOLERANCE: f64 = 1.02;

/// The instructions of one repetition of a piece of work.
struct Count {
    work: String,
    issuing: f64,
    completing: f64,
}

impl Count {
    fn total(&self) -> f64 {
        self.issuing + self.completing
    }
}

/// Builds today's `benches/instructions.rs` against the checkout at `tree`, in `project`.
fn build(tree: &Path, project: &Path) -> Result<()> {
    let manifest = format!(
        "[package]\nname = 'instructions'\nedition = '2024'\n[workspace]\n\
         [[bin]]\nname = 'instructions'\npath = {}\n\
         [dependencies]\nebbtide = {{ path = {}, default-features = false, features = ['cpu'] }}\n\
         [profile.release]\ncodegen-units = 1\nlto = 'thin'\n",
        json!(root().join("benches/instructions.rs")),
        json!(tree),
    );
    fs::create_dir_all(project)?;
    fs::write(project.join("Cargo.toml"), manifest)?;
    fs::copy(tree.join("Cargo.lock"), project.join("Cargo.lock"))?;
    run(cargo("build --quiet --release --target-dir target").current_dir(project))
}

/// The total in one of callgrind's files.
fn total(file: &Path) -> Result<f64> {
    let text = fs::read_to_string(file).with_context(|| format!("callgrind wrote no {file:?}"))?;
    let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
    Ok(total.with_context(|| format!("{file:?} has no total"))?.trim().parse()?)
}

fn measure(tree: &Path, name: &str) -> Result<Vec<Count>> {
    let project = target().join("instructions").join(name);
    build(tree, &project)?;
    let output = scrubbed("valgrind")
        .args(["--quiet", "--tool=callgrind", "--dump-before=end_of_part"])
        .args(["--callgrind-out-file=part", "target/release/instructions"])
        .current_dir(&project)
        .stderr(Stdio::inherit())
        .output()
        .context("this needs valgrind: apt-get install valgrind")?;
    ensure!(output.status.success(), "the benchmark ended with {}", output.status);

    // It prints the number of repetitions, and then the name of each part.
    let printed = String::from_utf8(output.stdout)?;
    let mut lines = printed.lines();
    let repeats: f64 = lines.next().context("the benchmark printed nothing")?.parse()?;
    let each = |part: usize| {
        Ok::<_, anyhow::Error>(total(&project.join(format!("part.{part}")))? / repeats)
    };
    let mut counts = Vec::new();
    for (line, part) in lines.zip(1..) {
        if let Some(work) = line.strip_suffix(", issuing") {
            let work = work.to_owned();
            counts.push(Count { work, issuing: each(part)?, completing: each(part + 1)? });
        }
    }
    ensure!(!counts.is_empty(), "the benchmark counted nothing");
    Ok(counts)
}

/// Prints the counts. With `against`, it counts that commit too, and fails if a count has risen.
pub(crate) fn count(against: Option<&str>) -> Result<()> {
    let counts = measure(&root(), "checkout")?;
    println!("\n| Work | Issuing | Completing | Total |\n|---|---|---|---|");
    for count @ Count { work, issuing, completing } in &counts {
        println!("| {work} | {issuing:.0} | {completing:.0} | {:.0} |", count.total());
    }
    let Some(commit) = against else { return Ok(()) };

    let earlier = measure(&export(commit)?, "earlier")?;
    println!("\n| Work | Total at {commit} | Total now | Ratio |\n|---|---|---|---|");
    let mut risen = Vec::new();
    for (then, now) in iter::zip(&earlier, &counts) {
        let ratio = now.total() / then.total();
        println!("| {} | {:.0} | {:.0} | {ratio:.3} |", now.work, then.total(), now.total());
        if ratio > TOLERANCE {
            risen.push(&*now.work);
        }
    }
    ensure!(risen.is_empty(), "more than 2% above {commit}: {}", risen.join(", "));
    Ok(())
}
