//! The compile cache. These tests compile WGSL, since that needs no external compiler. Each
//! backend's own tests check that its cache keys cover all that its compiler depends on.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ebbtide::{Client, CompileCache, ErrorKind, Graph, Result, Source, Topology};
use ebbtide_testkit::{alone, assert_fails, in_child};

/// Compiles a kernel that has `number` in its source, and returns the serialized executable.
fn compile(cache: &CompileCache, number: u32) -> Result<Vec<u8>> {
    let mut graph = Graph::new("cached");
    let out = graph.temporary::<u32>([1])?;
    let code = format!(
        "@group(0) @binding(0) var<storage, read_write> out: u32;
         @compute @workgroup_size(1) fn main() {{ out = {number}u; }}"
    );
    graph.launch(Source::wgsl(&code), 1, &out);
    Topology::new("vulkan", "vulkan1.2")?
        .with_compile_cache(cache.clone())
        .compile(&graph)?
        .serialize()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
    files.sort();
    files
}

/// A value that changes only if the file at `path` is replaced by a new one.
fn file_identity(path: &Path) -> same_file::Handle {
    same_file::Handle::from_path(path).unwrap()
}

#[test]
fn an_entry_is_used_until_the_source_changes_or_it_is_damaged() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let cache = CompileCache::new(folder.path(), 1 << 20);
    let expected = compile(&CompileCache::off(), 1)?;
    assert_eq!(compile(&cache, 1)?, expected);
    let [entry] = &files(folder.path())[..] else { panic!("not one entry") };
    let whole = fs::read(entry).unwrap();
    let first = file_identity(entry);
    assert_eq!((compile(&cache, 1)?, file_identity(entry)), (expected.clone(), first));

    assert_ne!(compile(&cache, 2)?, expected);
    let other = files(folder.path()).into_iter().find(|it| it != entry).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for damaged in
        [&whole[..whole.len() - 1], &whole[..9], &[], &flipped, &fs::read(other).unwrap()]
    {
        fs::write(entry, damaged).unwrap();
        assert_eq!(
            (compile(&cache, 1)?, fs::read(entry).unwrap()),
            (expected.clone(), whole.clone())
        );
    }
    Ok(())
}

#[test]
fn the_entries_used_longest_ago_go_and_other_files_stay() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    compile(&CompileCache::new(folder.path(), 1 << 20), 100)?;
    let favourite = files(folder.path()).remove(0);
    let first = file_identity(&favourite);
    let size = fs::metadata(&favourite).unwrap().len();
    let [notes, running, abandoned] = ["notes.entry", "unfinished-entry-a", "unfinished-entry-b"]
        .map(|it| folder.path().join(it));
    for (path, hours) in [(&notes, 9), (&running, 0), (&abandoned, 2)] {
        fs::File::create(path)
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_hours(hours))
            .unwrap();
    }
    let cache = CompileCache::new(folder.path(), 3 * size);
    for number in 101..110 {
        compile(&cache, number)?;
        compile(&cache, 100)?;
    }
    // Three entries fit, and two of the three other files stay.
    assert_eq!((files(folder.path()).len(), file_identity(&favourite)), (3 + 2, first));
    assert!(notes.exists() && running.exists() && !abandoned.exists());
    compile(&CompileCache::new(folder.path(), size - 1), 200)?;
    assert_eq!(
        files(folder.path()).len(),
        3 + 2,
        "an entry too large for the cache displaced some"
    );
    Ok(())
}

#[test]
fn a_folder_that_cannot_be_used_only_costs_speed() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let expected = compile(&CompileCache::off(), 1)?;
    let [file, blocked] = ["file", "blocked"].map(|it| folder.path().join(it));
    fs::write(&file, "").unwrap();
    compile(&CompileCache::new(&blocked, 1 << 20), 1)?;
    let entry = files(&blocked).remove(0);
    // A folder in the entry's place can be neither read nor replaced.
    fs::remove_file(&entry).and_then(|()| fs::create_dir(&entry)).unwrap();
    for path in [&file, &file.join("below"), &blocked] {
        assert_eq!(compile(&CompileCache::new(path, 1 << 20), 1)?, expected);
    }
    assert_eq!(files(&blocked), [entry]);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_new_folder_is_private_and_one_that_others_can_write_is_not_used() -> Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("cache");
    let cache = CompileCache::new(&folder, 1 << 20);
    compile(&cache, 1)?;
    assert_eq!(fs::metadata(&folder).unwrap().permissions().mode() & 0o777, 0o700);
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
    compile(&cache, 2)?;
    // A folder of another user's is not used either. Only root can make one, so for anyone else the
    // folder is usable again, and gains an entry.
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let given_away = std::os::unix::fs::chown(&folder, Some(54321), None).is_ok();
    compile(&cache, 3)?;
    assert_eq!(files(&folder).len(), if given_away { 1 } else { 2 });
    Ok(())
}

#[test]
fn processes_that_share_a_small_cache_all_get_the_right_code() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let variables =
        [("EBBTIDE_CACHE_DIR", folder.path().to_str().unwrap()), ("EBBTIDE_CACHE_SIZE", "4KiB")];
    // `in_child` runs this test again in a new process, and finds the test by its thread's name.
    let name = std::thread::current().name().unwrap().to_owned();
    let children: Vec<_> = std::thread::scope(|scope| {
        let start = || {
            std::thread::Builder::new()
                .name(name.clone())
                .spawn_scoped(scope, || in_child(&variables))
                .unwrap()
        };
        [start(), start(), start()].into_iter().filter_map(|it| it.join().unwrap()).collect()
    });
    if children.is_empty() {
        // This is one of the three child processes.
        let expected =
            (0..12).map(|it| compile(&CompileCache::off(), it)).collect::<Result<Vec<_>>>()?;
        for number in (0..100).map(|_| fastrand::u32(..12)) {
            assert!(compile(&CompileCache::from_env()?, number)? == expected[number as usize]);
        }
        return Ok(());
    }
    assert!(children.iter().all(|it| it.status.success()), "{children:?}");
    let total: u64 = files(folder.path()).iter().map(|it| fs::metadata(it).unwrap().len()).sum();
    assert!((1..=4096).contains(&total), "{total}");
    Ok(())
}

#[test]
fn the_default_folder_is_in_the_users_own() {
    let caches = if cfg!(windows) { r"C:\caches" } else { "/caches" };
    let variable = if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" };
    let variables = [("EBBTIDE_CACHE_DIR", ""), (variable, caches)];
    alone(&variables, || {
        let client = crate::cpu()?;
        assert_eq!(client.compile_cache()?.folder(), Some(&*Path::new(caches).join("ebbtide")));
        client.set_compile_cache(CompileCache::off())?;
        assert_eq!(client.compile_cache()?.folder(), None);
        Ok(())
    });
}

#[test]
fn the_environment_can_switch_it_off() {
    alone(&[("EBBTIDE_CACHE_SIZE", "off")], || {
        assert_eq!(crate::cpu()?.compile_cache()?, CompileCache::off());
        Ok(())
    });
}

#[test]
fn a_size_that_makes_no_sense_names_its_variable() {
    alone(&[("EBBTIDE_CACHE_SIZE", "plenty")], || {
        assert_fails(Client::new(), ErrorKind::InvalidSetting, "EBBTIDE_CACHE_SIZE");
        Ok(())
    });
}
