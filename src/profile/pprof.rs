//! The pprof format: the part of its `profile.proto` that a heap profile needs.

use std::collections::HashMap;

use prost::Message;

use super::{Frame, Traceback};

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

/// Two numbers: a sample type and its unit, a label and its text, or a function and a line.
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

/// A profile in the making. It resolves each stack once.
#[derive(Default)]
pub(super) struct Profile {
    root: Root,
    strings: HashMap<String, u64>,
    functions: HashMap<(u64, u64), u64>,
    locations: HashMap<Frame, u64>,
    stacks: HashMap<Traceback, Vec<u64>>,
}

impl Profile {
    pub(super) fn new() -> Self {
        let mut profile = Self::default();
        profile.string("");
        profile.root.sample_types = profile.pairs(&[("allocations", "count"), ("space", "bytes")]);
        profile
    }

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

    /// Adds `count` objects of `size` bytes each.
    pub(super) fn add(&mut self, site: &Traceback, count: u64, size: u64, labels: &[(&str, &str)]) {
        let locations = self.stacks.get(site).cloned().unwrap_or_else(|| {
            let ids: Vec<_> = site.frames().into_iter().map(|it| self.location(it)).collect();
            self.stacks.insert(site.clone(), ids.clone());
            ids
        });
        let labels = self.pairs(labels);
        let values = vec![count, count.saturating_mul(size)];
        self.root.samples.push(Sample { locations, values, labels });
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        self.root.encode_to_vec()
    }
}
