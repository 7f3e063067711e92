//! Runs the conformance suite on the plugin, both with memory that the host can see and with opaque
//! memory. It leaves out the scenarios that need a kernel, or the engine's statistics or settings.

use ebbtide::{ClientBuilder, Result, Source, Stream};
use ebbtide_testkit::Gate;
use ebbtide_testkit::conformance::{Cpu, Target};

use crate::support::{CALL, builder, gated, load_calling};

#[derive(Default)]
struct Xla<const OPAQUE: bool>;

impl<const OPAQUE: bool> Target for Xla<OPAQUE> {
    const ON_ENGINE: bool = false;

    fn builder(&self) -> ClientBuilder {
        builder(OPAQUE)
    }

    fn add(&self) -> Source {
        Cpu.add()
    }

    fn increase(&self) -> Source {
        Cpu.increase()
    }

    fn occupy(&self, stream: &Stream) -> Result<Box<dyn Send>> {
        let gate = Gate::default();
        let blocked = load_calling(stream.client(), CALL, gated(&gate))?;
        stream.execute(&blocked, &[&stream.zeros::<u32>([4])?])?;
        Ok(Box::new(gate))
    }
}

mod in_host_memory {
    ebbtide_testkit::conformance!(without_engine [] for super::Xla<false>);
}

mod in_opaque_memory {
    ebbtide_testkit::conformance!(without_engine [no_aliasing] for super::Xla<true>);
}
