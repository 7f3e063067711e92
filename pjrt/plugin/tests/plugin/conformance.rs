//! Runs the conformance suite on the plugin, without the scenarios that need the engine.

use ebbtide::{ClientBuilder, Result, Source, StableHlo, Stream};
use ebbtide_testkit::Gate;
use ebbtide_testkit::conformance::{Cpu, Target};

use crate::support::{EXCHANGE, answering, builder};

#[derive(Default)]
struct OwnPlugin;

impl Target for OwnPlugin {
    const ON_ENGINE: bool = false;

    fn builder(&self) -> ClientBuilder {
        builder()
    }

    fn add(&self) -> Source {
        Cpu.add()
    }

    fn increase(&self) -> Source {
        Cpu.increase()
    }

    fn occupy(&self, stream: &Stream) -> Result<Box<dyn Send>> {
        let gate = Gate::default();
        let pass = gate.pass();
        let options = answering(move |sent| {
            pass();
            Ok(sent.to_vec())
        });
        let blocked = stream.client().compile_and_load(&StableHlo::new(EXCHANGE), options)?;
        stream.execute(&blocked, &[&stream.zeros::<bool>([0])?, &stream.zeros::<u32>([4])?])?;
        Ok(Box::new(gate))
    }
}

ebbtide_testkit::conformance!(without_engine [no_aliasing] for OwnPlugin);
