//! A program for each release, which uses all of that release's Rust API.
//!
//! Nothing here runs. `cargo xtask api` compiles it, and an error means that a user's program would
//! stop compiling too. `cargo xtask api --freeze COMMIT` writes the files of a new release.

#[rustfmt::skip]
#[path = "8f1e30c.rs"]
mod release_8f1e30c;

/// The generated programs cannot name the private traits that seal `Args`, `HostData`, `KernelFn` and
/// `Program`, so this requires the types that release 8f1e30c accepts for them.
#[expect(dead_code, reason = "it is only compiled")]
mod sealed_traits {
    use std::ops::Range;
    use std::sync::Arc;

    use ebbtide::{Arg, Args, Array, Graph, HostData, Program, Source, StableHlo, Value};

    fn args<'a, V: 'a>(_: impl Args<'a, V>) {}

    fn host_data<D: HostData<f32>>() {}

    fn program<P: Program>() {}

    fn accepted(a: &Array, value: &Value) {
        args(a);
        args(value);
        args::<Array>(());
        args((value, 1u32));
        args((a, a, a, a, a, a, a, a, a, a, a, a, a, a, a, 1f32));
        args(&[Arg::from(a)][..]);

        host_data::<&[f32]>();
        host_data::<&Vec<f32>>();
        host_data::<&[f32; 2]>();
        host_data::<[f32; 2]>();
        host_data::<Vec<f32>>();
        host_data::<Box<[f32]>>();
        host_data::<Arc<[f32]>>();

        program::<Graph>();
        program::<StableHlo>();

        let _ = Source::closure("none", |_: Range<usize>| {});
        let _ = Source::closure("each kind", |_: Range<usize>, _: &[u8], _: &mut [u8], _: bool| {});
        type N = u8;
        let most = |_: Range<usize>,
                    _: N,
                    _: N,
                    _: N,
                    _: N,
                    _: N,
                    _: N,
                    _: N,
                    _: N,
                    _: N,
                    _: N,
                    _: N,
                    _: N| {};
        let _ = Source::closure("twelve", most);
    }
}

/// The generated programs expand no macros, so this uses each form and group of the conformance
/// suite that release 8f1e30c has.
mod conformance_macro {
    use ebbtide::{ClientBuilder, Result, Source, Stream};
    use ebbtide_testkit::conformance::{Losable, Target};

    #[derive(Default)]
    struct Backend;

    impl Target for Backend {
        fn builder(&self) -> ClientBuilder {
            unreachable!()
        }

        fn add(&self) -> Source {
            unreachable!()
        }

        fn increase(&self) -> Source {
            unreachable!()
        }

        fn occupy(&self, _: &Stream) -> Result<Box<dyn Send>> {
            unreachable!()
        }
    }

    impl Losable for Backend {
        fn lose(&self) {}
    }

    mod whole {
        use super::Backend;

        ebbtide_testkit::conformance!(Backend, [two_devices, aliasing, exports, device_loss]);
    }

    mod only {
        use super::Backend;

        ebbtide_testkit::conformance!(only [no_aliasing] for Backend);
    }

    mod without_engine {
        use super::Backend;

        ebbtide_testkit::conformance!(without_engine [two_devices] for Backend);
    }
}
