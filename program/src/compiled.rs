//! A compiled program of either kind, and the file that stores it.
//!
//! The file is a container: a header, the platform and target, the saved callbacks, the payload of
//! a graph or a module, and a checksum. `docs/executables.md` specifies it. Every later release has
//! to read what this one writes, so any change to the bytes needs a new [`VERSION`]. A
//! program is written in the oldest version that can store it, so that older releases read it too.

use ebbtide_runtime_core::ensure;
use ebbtide_runtime_core::executable::Description;
use ebbtide_runtime_core::wire::{Reader, Writer, malformed};
use sha2::{Digest, Sha256};

use crate::cache::hex;
use crate::{CompiledModule, HostCallback, PlannedGraph, Result, SavedCallback};

const MAGIC: [u8; 8] = *b"EBBTIDEX";
/// The latest format version. Each version can store all that the one before it can.
const VERSION: u64 = 2;
/// The header is the magic number, the version and the file's size, at eight bytes each.
const HEADER_BYTES: usize = 24;
const CHECKSUM_BYTES: usize = 32;
/// The longest name of a platform or a target that is read. Error messages quote those names.
const MAX_NAME_BYTES: usize = 256;

/// The tags that tell a file's kind of payload.
const GRAPH: u64 = 0;
const MODULE: u64 = 1;

/// A program that has been compiled for one kind of device, and can be stored as bytes.
#[derive(Debug)]
pub struct CompiledProgram {
    platform: String,
    target: String,
    payload: Payload,
    /// Empty unless the program was read from a file.
    saved_callbacks: Vec<SavedCallback>,
}

/// What a [`CompiledProgram`] runs.
#[derive(Debug)]
#[non_exhaustive]
pub enum Payload {
    /// A graph of kernels, for a native backend.
    Graph(PlannedGraph),
    /// A StableHLO module, for the backend that compiled it.
    Module(CompiledModule),
}

/// Why a program is being turned into bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The bytes will be read back.
    File,
    /// The bytes are only hashed. They need not be readable, but must tell programs apart.
    Fingerprint,
}

impl CompiledProgram {
    /// A program for the backend called `platform`, such as `cuda`. `target` is that of the
    /// compiler which made its code, such as `sm_90`. A file can be read back only if neither name
    /// has more than 256 bytes.
    pub fn new(platform: &str, target: &str, payload: Payload) -> Self {
        Self {
            platform: platform.to_owned(),
            target: target.to_owned(),
            payload,
            saved_callbacks: Vec::new(),
        }
    }

    /// The name of the backend that the program is for.
    pub fn platform(&self) -> &str {
        &self.platform
    }

    /// What the program's code runs on.
    pub fn target(&self) -> &str {
        &self.target
    }

    /// The graph or the module.
    #[inline]
    pub fn payload(&self) -> &Payload {
        &self.payload
    }

    /// What the program takes, makes and needs on each device.
    #[inline]
    pub fn description(&self) -> &Description {
        match &self.payload {
            Payload::Graph(graph) => graph.description(),
            Payload::Module(module) => module.description(),
        }
    }

    /// The callbacks that were stored with the program, if it was read from a file.
    pub fn saved_callbacks(&self) -> &[SavedCallback] {
        &self.saved_callbacks
    }

    /// Computes 64 hexadecimal digits that are the same, in any process, for the same program, code
    /// and target. Callbacks do not count. If a graph has a kernel that exists only
    /// [in this process](crate::CompiledKernel::in_process), the digits mean nothing in another.
    pub fn fingerprint(&self) -> Result<String> {
        Ok(hex(&Sha256::digest(self.contents(Purpose::Fingerprint, &[])?)))
    }

    /// Writes bytes that [`deserialize`](Self::deserialize) reads, in any process and any later
    /// release. They include the [saved callbacks](Self::saved_callbacks). It fails for a graph
    /// with a kernel that has no binary.
    pub fn serialize(&self) -> Result<Vec<u8>> {
        self.file(&self.saved_callbacks)
    }

    /// Like [`serialize`](Self::serialize), but saves those of `callbacks` that have a serializer,
    /// in place of any that were saved before.
    pub fn serialize_with(&self, callbacks: &[HostCallback]) -> Result<Vec<u8>> {
        self.file(&SavedCallback::save_all(callbacks)?)
    }

    /// Reads what [`serialize`](Self::serialize) wrote. Bytes that are cut short, altered by
    /// accident or of a newer format are refused. A graph is checked and planned like a new one.
    ///
    /// This runs no code from the file, so it is safe for any bytes. The checksum is no signature,
    /// though: run the program only if you trust whoever made the file.
    pub fn deserialize(bytes: &[u8]) -> Result<Self> {
        let (version, contents) = check_container(bytes)?;
        Self::read(version, contents)
            .map_err(|error| error.within("the serialized executable cannot be used"))
    }

    fn file(&self, saved: &[SavedCallback]) -> Result<Vec<u8>> {
        let mut file = self.contents(Purpose::File, saved)?;
        let checksum = Sha256::digest(&file);
        file.extend_from_slice(&checksum);
        Ok(file)
    }

    /// The oldest format version that can store the program.
    fn format_version(&self) -> u64 {
        match &self.payload {
            Payload::Graph(graph) => graph.format_version(),
            Payload::Module(_) => 1,
        }
    }

    /// The whole file but for its checksum.
    fn contents(&self, purpose: Purpose, saved: &[SavedCallback]) -> Result<Vec<u8>> {
        let mut out = Writer::default();
        // The zero stands for the file's size, which is filled in below.
        out.raw(&MAGIC).put(&self.format_version()).put(&0u64);
        out.put(&self.platform).put(&self.target).list(saved);
        match &self.payload {
            Payload::Graph(graph) => out.tag(GRAPH).bytes(&graph.payload(purpose)?),
            Payload::Module(module) => out.tag(MODULE).bytes(&module.payload(purpose)?),
        };
        // Room for the checksum is reserved here, where a lack of memory is an error and not an
        // abort. The vector keeps that capacity when it is truncated.
        let mut file = out.raw(&[0; CHECKSUM_BYTES]).finish()?;
        let size = file.len();
        file[HEADER_BYTES - 8..HEADER_BYTES].copy_from_slice(&(size as u64).to_le_bytes());
        file.truncate(size - CHECKSUM_BYTES);
        Ok(file)
    }

    /// Reads what lies between a file's header and its checksum.
    fn read(version: u64, bytes: &[u8]) -> Result<Self> {
        let mut input = Reader(bytes);
        let platform: String = input.get()?;
        let target: String = input.get()?;
        if platform.len().max(target.len()) > MAX_NAME_BYTES {
            return Err(malformed("its target's name is too long"));
        }
        let saved_callbacks = input.get()?;
        let kind = input.tag("kind of executable", 2)?;
        let payload = input.bytes()?;
        input.finish()?;
        let payload = match kind {
            GRAPH => Payload::Graph(PlannedGraph::read(payload)?),
            _ => Payload::Module(CompiledModule::read(payload)?),
        };
        let program = Self { platform, target, payload, saved_callbacks };
        if program.format_version() > version {
            return Err(malformed(format!("it has parts that format version {version} lacks")));
        }
        Ok(program)
    }
}

/// Checks a file's magic number, version, size and checksum. Returns its version, and what lies
/// between its header and its checksum.
fn check_container(file: &[u8]) -> Result<(u64, &[u8])> {
    let size = file.len();
    // A file that ends within the magic number passes here, to be reported below as cut short.
    ensure!(
        size > 0 && MAGIC.starts_with(&file[..size.min(MAGIC.len())]),
        InvalidArgument,
        "these {size} bytes are not a serialized executable of Ebbtide's"
    );
    ensure!(
        size >= HEADER_BYTES + CHECKSUM_BYTES,
        InvalidArgument,
        "the serialized executable is cut short, at {size} bytes"
    );
    let (version, stated): (u64, u64) = Reader(&file[MAGIC.len()..]).get()?;
    ensure!(
        (1..=VERSION).contains(&version),
        Unsupported,
        "the serialized executable has format version {version}, and this release reads up to \
         {VERSION}; upgrade Ebbtide, or compile it again"
    );
    let problem = if stated > size as u64 { "is cut short" } else { "has been altered" };
    ensure!(
        stated == size as u64,
        InvalidArgument,
        "the serialized executable {problem}: it has {size} bytes, and should have {stated}"
    );
    let (covered, checksum) = file.split_at(size - CHECKSUM_BYTES);
    ensure!(
        Sha256::digest(covered)[..] == *checksum,
        InvalidArgument,
        "the serialized executable has been altered: its checksum is wrong"
    );
    Ok((version, &covered[HEADER_BYTES..]))
}
