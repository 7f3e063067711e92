//! Writes heap profiles in pprof's format, which is a Protocol Buffers message.
//!
//! The structs here declare the part of pprof's `profile.proto` that a heap profile needs. In that
//! format, every text is an index into one table of strings, whose first entry must be empty.
//! Samples refer to locations, and locations to functions, by ids that start at 1.

use std::collections::HashMap;

use prost::Message;

use crate::{Frame, Site};

/// The outermost message, which `profile.proto` calls `Profile`.
#[derive(Message)]
struct Root {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<Pair>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
}

/// Stands for three messages that each start with two numbers: `ValueType` (a sample type and its
/// unit), `Label` (a key and its text) and `Line` (a function's id and a line number).
#[derive(Message)]
struct Pair(#[prost(uint64, tag = "1")] u64, #[prost(uint64, tag = "2")] u64);

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Pair>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, optional, tag = "4")]
    line: Option<Pair>,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

/// A profile that is being built. Its maps hold the index or id of everything that is in `root`
/// already, so that each thing is stored once and each site's frames are looked up once.
#[derive(Default)]
pub(crate) struct Profile {
    root: Root,
    strings: HashMap<String, u64>,
    /// Keyed by the indices of a function's name and file.
    functions: HashMap<(u64, u64), u64>,
    locations: HashMap<Frame, u64>,
    /// The ids of each site's locations, innermost first.
    stacks: HashMap<Site, Vec<u64>>,
}

impl Profile {
    pub(crate) fn new() -> Self {
        let mut profile = Self::default();
        profile.string("");
        profile.root.sample_types = profile.pairs(&[("allocations", "count"), ("space", "bytes")]);
        profile
    }

    /// The index of `text` in the table of strings, to which it is added if it is new.
    fn string(&mut self, text: &str) -> u64 {
        self.strings.get(text).copied().unwrap_or_else(|| {
            let index = self.root.strings.len() as u64;
            self.root.strings.push(text.to_owned());
            self.strings.insert(text.to_owned(), index);
            index
        })
    }

    fn pairs(&mut self, texts: &[(&str, &str)]) -> Vec<Pair> {
        texts.iter().map(|(a, b)| Pair(self.string(a), self.string(b))).collect()
    }

    /// The id of the location for `frame`, which is added, with its function, if it is new.
    fn location(&mut self, frame: Frame) -> u64 {
        if let Some(&id) = self.locations.get(&frame) {
            return id;
        }
        // Viewers list functions by name, so one that has none goes by its file and line.
        let name = match &*frame.function_name {
            "" => self.string(&frame.to_string()),
            name => self.string(name),
        };
        let file = self.string(&frame.file_name);
        let Root { functions, locations, .. } = &mut self.root;
        let function = *self.functions.entry((name, file)).or_insert_with(|| {
            functions.push(Function { id: functions.len() as u64 + 1, name, file });
            functions.len() as u64
        });
        let id = locations.len() as u64 + 1;
        locations.push(Location { id, line: Some(Pair(function, frame.line_num.into())) });
        self.locations.insert(frame, id);
        id
    }

    /// Adds one sample, which stands for `count` objects of `size` bytes each.
    pub(crate) fn add(&mut self, site: &Site, count: u64, size: u64, labels: &[(&str, &str)]) {
        let locations = self.stacks.get(site).cloned().unwrap_or_else(|| {
            let ids: Vec<_> = site.frames().into_iter().map(|it| self.location(it)).collect();
            self.stacks.insert(site.clone(), ids.clone());
            ids
        });
        let labels = self.pairs(labels);
        let values = vec![count, count.saturating_mul(size)];
        self.root.samples.push(Sample { locations, values, labels });
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        self.root.encode_to_vec()
    }
}
