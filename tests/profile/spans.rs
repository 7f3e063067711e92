//! The `tracing` spans that the runtime enters.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ebbtide::{ErrorKind, LoadOptions, Result, Source};
use ebbtide_testkit::{Gate, alone, assert_fails};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::cpu;
use crate::executables::graph;

/// A subscriber that keeps each span's name and fields, as one line of text.
#[derive(Default)]
struct Spans(Mutex<Vec<String>>);

impl Subscriber for Spans {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "ebbtide"
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        ebbtide_runtime_core::sync::assert_unlocked();
        let mut text = span.metadata().name().to_owned();
        span.record(&mut |field: &Field, value: &dyn Debug| {
            write!(text, " {field}={value:?}").unwrap();
        });
        self.0.lock().unwrap().push(text.replace('"', ""));
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn spans_of<R>(body: impl FnOnce() -> Result<R>) -> Result<Vec<String>> {
    let spans = Arc::new(Spans::default());
    tracing::subscriber::with_default(spans.clone(), body)?;
    Ok(spans.0.lock().unwrap().clone())
}

#[test]
fn each_kind_of_work_has_a_span() {
    // This runs in a process of its own. `tracing` caches whether anyone listens to a span, and the
    // threads of other tests, which have no subscriber, could make it cache that nobody does.
    alone(&[], || {
        let client = cpu().build()?;
        let gate = Gate::default();
        let stream = client.stream()?;
        let x = client.empty::<u32>([2])?;
        assert_eq!(spans_of(|| stream.put([1u32], [1]))?[0], "transfer kind=put bytes=4");
        assert_eq!(spans_of(|| stream.copy_of(&x))?[0], "transfer kind=copy bytes=8");
        assert_eq!(spans_of(|| x.to_vec::<u32>())?[0], "transfer kind=read bytes=8");

        let nothing = || client.kernel(Source::closure("nothing", |_: std::ops::Range<usize>| ()));
        let kernel = nothing()?;
        let graph = graph(8)?;
        assert_eq!(spans_of(nothing)?, ["compile kind=kernel"]);
        assert_eq!(spans_of(|| stream.launch(&kernel, 1, ()))?, ["launch kernel=nothing"]);
        let load = || client.compile_and_load(&graph, LoadOptions::new());
        assert_eq!(spans_of(load)?, ["compile kind=executable", "compile kind=load"]);
        let loaded = load()?;
        let input = client.empty::<u8>([8])?;
        assert_eq!(spans_of(|| loaded.execute(&[&input]))?, ["execute executable=step"]);
        assert_eq!(spans_of(|| client.collect_garbage())?[0], "collect kind=garbage");
        assert_eq!(spans_of(|| client.trim())?, ["collect kind=trim"]);

        let held = stream.call(gate.pass())?;
        let wait = || {
            assert_fails(held.wait_timeout(Duration::from_millis(1)), ErrorKind::Timeout, "");
            Ok(())
        };
        assert_eq!(spans_of(wait)?, ["wait"]);
        Ok(())
    });
}
