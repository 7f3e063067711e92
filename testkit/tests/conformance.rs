//! Runs the conformance suite on every target that needs no special hardware: the CPU backend, and
//! the simulator both with unified memory and as a discrete card.
#![cfg(not(ebbtide_loom))]

mod cpu {
    use ebbtide_testkit::conformance::Cpu;

    ebbtide_testkit::conformance!(
        Cpu,
        [two_devices, aliasing, exports, limits, library_calls, clock, timed_library_calls]
    );
}

mod unified_sim {
    use ebbtide_testkit::conformance::Simulated;

    ebbtide_testkit::conformance!(
        Simulated<false>,
        [
            two_devices,
            aliasing,
            exports,
            limits,
            device_loss,
            library_calls,
            clock,
            timed_library_calls
        ]
    );
}

mod discrete_sim {
    use ebbtide_testkit::conformance::Simulated;

    ebbtide_testkit::conformance!(
        Simulated<true>,
        [
            two_devices,
            no_aliasing,
            exports,
            limits,
            device_loss,
            library_calls,
            clock,
            timed_library_calls
        ]
    );
}
