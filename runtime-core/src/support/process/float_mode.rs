//! Keeping the floating-point mode as it was when a native library is loaded.

/// Runs `load`, which loads a library, and then restores this thread's floating-point mode.
///
/// A library that was linked with `-ffast-math` switches on the flushing of subnormal numbers to
/// zero as it loads. That would change the results of the user's own arithmetic, on this thread and
/// on every thread that it starts later.
pub fn keeping_float_mode<R>(load: impl FnOnce() -> R) -> R {
    /// Room for a `fenv_t`, whose layout differs between systems but is never this large.
    type Environment = [u128; 8];
    unsafe extern "C" {
        fn fegetenv(saved: *mut Environment) -> std::ffi::c_int;
        fn fesetenv(saved: *const Environment) -> std::ffi::c_int;
    }
    let mut saved = Environment::default();
    // SAFETY: `saved` is large enough, and aligned enough, for the `fenv_t` that this writes.
    unsafe { fegetenv(&raw mut saved) };
    let loaded = load();
    // SAFETY: `fegetenv` filled `saved`, so this restores the mode that Rust code already ran
    // under.
    unsafe { fesetenv(&raw const saved) };
    loaded
}
