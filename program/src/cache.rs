//! The compile cache on disk, which [`compile_kernel`](crate::compile_kernel) and
//! [`CompiledModule::compile`](crate::CompiledModule::compile) read and fill.
//!
//! Each entry is one file. Its name is a hash of everything that went into compiling it, and it
//! ends with a checksum. An entry is written under a temporary name and then renamed into place, so
//! processes can share a folder without a lock. A damaged entry counts as a miss.
//!
//! A file's modification time records when the entry was last used, and decides which entries are
//! evicted first.
//!
//! Evicting has to list the whole folder, which takes far longer than a write. So only a few writes
//! evict, and those leave an eighth of the cache free for the writes in between. A write's key
//! decides whether it is one of them. Keys are as good as random, so this needs no count that the
//! processes would have to share.

use std::env;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ebbtide_gc::Threshold;
use ebbtide_runtime_core::{error, process};
use sha2::{Digest, Sha256};

use crate::Result;

const DEFAULT_BYTES: u64 = 1 << 30;
/// Evicting lists the whole folder, so the number of entries has a limit too.
const MAX_ENTRIES: u64 = 8192;
/// Evicting leaves one part in this many free, of both limits.
const HEADROOM: u64 = 8;
/// How often the cache evicts, on average, while the writes add up to its headroom. The chance that
/// it never does so in that time, and passes a limit until it next does, is e to the minus this.
const EVICTIONS_PER_HEADROOM: u64 = 16;
/// A cache of at most this size has so few entries that every write evicts. It needs no headroom.
const SMALL_CACHE: u64 = 256 << 10;
const CHECKSUM_BYTES: usize = 32;
const SUFFIX: &str = ".entry";
/// The start of the name that an entry has while it is being written.
const UNFINISHED: &str = "unfinished-entry-";
/// An unfinished entry of this age is taken to be from a process that has died, and is removed.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Names an entry by everything that decides its contents.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key(pub(crate) [u8; 32]);

impl Key {
    /// Hashes `parts` and this release's version. Each part follows its length, so that different
    /// lists cannot run together into the same bytes.
    pub(crate) fn new(parts: &[&[u8]]) -> Self {
        let mut hash = Sha256::new();
        for part in [env!("CARGO_PKG_VERSION").as_bytes()].iter().chain(parts) {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        Self(hash.finalize().into())
    }

    /// The checksum covers the key too, so an entry that was copied to another name is a miss.
    fn checksum(&self, contents: &[u8]) -> [u8; CHECKSUM_BYTES] {
        Sha256::new().chain_update(self.0).chain_update(contents).finalize().into()
    }
}

/// A folder that keeps what has been compiled, for any number of processes.
///
/// The code in the folder gets run, so nobody but you should be able to write there. A folder that
/// belongs to another user, or that everyone can write, is not used; on Windows that is not
/// checked. A folder that cannot be written causes no error: programs are compiled again each time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CompileCache {
    folder: Option<Arc<Path>>,
    max_bytes: u64,
}

/// The folder `ebbtide` in the place where this system keeps the user's caches.
fn users_folder() -> Option<PathBuf> {
    let named = |variable| env::var_os(variable).map(PathBuf::from).filter(|it| it.is_absolute());
    let in_home = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
    let base = named(if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" });
    Some(
        base.or_else(|| Some(env::home_dir().filter(|it| it.is_absolute())?.join(in_home)))?
            .join("ebbtide"),
    )
}

/// Sets the time of change of `file`, which is open for reading at `path`, to now.
fn mark_as_used(file: &File, path: &Path) -> io::Result<()> {
    // Windows changes the times only through a handle that may write.
    let writable = cfg!(windows).then(|| File::options().write(true).open(path)).transpose()?;
    writable.as_ref().unwrap_or(file).set_modified(SystemTime::now())
}

impl CompileCache {
    /// A cache in `folder`, of at most `max_bytes` and 8,192 entries. When it is nearly full, the
    /// entries that were used longest ago are removed.
    ///
    /// A leading `~` stands for the home folder.
    pub fn new(folder: impl AsRef<Path>, max_bytes: u64) -> Self {
        let folder = match folder.as_ref().strip_prefix("~") {
            Ok(rest) => env::home_dir().map(|home| home.join(rest)),
            Err(_) => Some(folder.as_ref().to_owned()),
        };
        // The path is made absolute now, since the process may change its working directory.
        let folder = folder.and_then(|it| std::path::absolute(it).ok()).filter(|_| max_bytes > 0);
        Self { folder: folder.map(Arc::from), max_bytes }
    }

    /// A cache that keeps nothing.
    pub fn off() -> Self {
        Self { folder: None, max_bytes: 0 }
    }

    /// The default cache. Its folder is `EBBTIDE_CACHE_DIR`, or else `ebbtide` in the user's cache
    /// folder. Its size is `EBBTIDE_CACHE_SIZE`, or else 1 GiB; the size `off` switches it off.
    pub fn from_env() -> Result<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let size =
            variable("EBBTIDE_CACHE_SIZE").map(|it| it.to_string_lossy().parse()).transpose();
        let size =
            size.map_err(|cause| error!(InvalidSetting, "EBBTIDE_CACHE_SIZE: {cause}, or `off`"))?;
        let folder = variable("EBBTIDE_CACHE_DIR").map(PathBuf::from).or_else(users_folder);
        Ok(match (folder, size.unwrap_or(Threshold::Bytes(DEFAULT_BYTES))) {
            (Some(folder), Threshold::Bytes(bytes)) => Self::new(folder, bytes),
            _ => Self::off(),
        })
    }

    /// The cache's folder, or `None` if the cache is off.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// The path of an entry, if the folder exists, is this user's, and is not writable by everyone.
    fn path(&self, key: Key) -> Option<PathBuf> {
        let folder = self.folder()?;
        process::owns(&fs::metadata(folder).ok()?).then(|| folder.join(hex(&key.0) + SUFFIX))
    }

    /// The contents of an entry, if it exists and is undamaged.
    pub(crate) fn get(&self, key: Key) -> Option<Vec<u8>> {
        let path = self.path(key)?;
        // Only a regular file is opened, since opening a pipe of that name would block.
        fs::metadata(&path).ok().filter(|it| it.is_file() && it.len() <= self.max_bytes)?;
        let file = File::open(&path).ok()?;
        let mut contents = Vec::new();
        (&file).take(self.max_bytes).read_to_end(&mut contents).ok()?;
        let checksum = contents.split_off(contents.len().checked_sub(CHECKSUM_BYTES)?);
        let _ = mark_as_used(&file, &path);
        (checksum == key.checksum(&contents)).then_some(contents)
    }

    /// Stores an entry if it can. A failure is not reported, since it only costs a later compile.
    pub(crate) fn put(&self, key: Key, contents: &[u8]) {
        let _ = self.try_put(key, contents);
    }

    fn try_put(&self, key: Key, contents: &[u8]) -> io::Result<()> {
        let bytes = (contents.len() + CHECKSUM_BYTES) as u64;
        let fits = bytes <= self.max_bytes;
        let Some(folder) = self.folder().filter(|_| fits) else { return Ok(()) };
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(folder)?;
        let Some(path) = self.path(key) else { return Ok(()) };
        let mut file = tempfile::Builder::new().prefix(UNFINISHED).tempfile_in(folder)?;
        file.write_all(contents)?;
        file.write_all(&key.checksum(contents))?;
        // The operating system stamps files from a coarse clock. Its stamp could make this entry
        // look older than one that `get` has just stamped, and so get it evicted first.
        file.as_file().set_modified(SystemTime::now())?;
        file.persist(path)?;
        if self.should_evict(key, bytes) { self.evict(folder) } else { Ok(()) }
    }

    /// Whether to evict after writing an entry of this size. The chance is in proportion to the
    /// share of the headroom that the entry takes.
    fn should_evict(&self, key: Key, bytes: u64) -> bool {
        let entries_that_fit = (self.max_bytes / bytes).min(MAX_ENTRIES);
        let one_in = (entries_that_fit / HEADROOM / EVICTIONS_PER_HEADROOM).max(1);
        let lot = u64::from_le_bytes(key.0.as_chunks().0[0]);
        self.max_bytes <= SMALL_CACHE || lot.is_multiple_of(one_in)
    }

    /// Removes abandoned files, and the oldest entries until the rest leave the headroom free.
    /// Files whose names the cache would not have chosen are left alone.
    fn evict(&self, folder: &Path) -> io::Result<()> {
        let mut entries = Vec::new();
        for file in fs::read_dir(folder)?.flatten() {
            let Ok(metadata) = file.metadata() else { continue };
            let name = file.file_name();
            let name = name.to_string_lossy();
            let used = metadata.modified()?;
            let is_key =
                |key: &str| key.len() == 64 && key.bytes().all(|it| it.is_ascii_hexdigit());
            if name.strip_suffix(SUFFIX).is_some_and(is_key) {
                entries.push((used, metadata.len(), file.path()));
            } else if name.starts_with(UNFINISHED)
                && used.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)
            {
                let _ = fs::remove_file(file.path());
            }
        }
        entries.sort_unstable();
        let spare_bytes = if self.max_bytes > SMALL_CACHE { self.max_bytes / HEADROOM } else { 0 };
        let mut total = 0u64;
        for (index, (_, bytes, path)) in (0..).zip(entries.iter().rev()) {
            total = total.saturating_add(*bytes);
            // The newest entry may reach into the headroom, or a large one would evict itself.
            let most_bytes = self.max_bytes - if index == 0 { 0 } else { spare_bytes };
            if total > most_bytes || index >= MAX_ENTRIES - MAX_ENTRIES / HEADROOM {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_writes_list_the_folder_and_the_cache_still_keeps_its_limit() {
        let folder = tempfile::tempdir().unwrap();
        let cache = CompileCache::new(folder.path(), 1 << 20);
        // Every listing removes an abandoned file, which shows how many there are.
        let abandoned = folder.path().join(UNFINISHED);
        let mut listings = 0;
        for number in 0..1500u32 {
            File::create(&abandoned).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
            let key = Key::new(&[&number.to_le_bytes()]);
            cache.put(key, &[0; 1024 - CHECKSUM_BYTES]);
            listings += usize::from(!abandoned.exists());
            assert!(cache.get(key).is_some());
        }
        assert!((100..300).contains(&listings), "{listings}");
        let entries = fs::read_dir(folder.path()).unwrap().count();
        assert!((896..=1024).contains(&entries), "{entries}");
    }
}
