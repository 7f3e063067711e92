//! Telling processors apart by the instructions that they can run.

/// Returns numbers that stand for this processor's instruction sets. Machine code that was compiled
/// for exactly one processor runs on another of the same architecture if their numbers are equal.
///
/// The list is empty on architectures other than x86-64 and 64-bit ARM. Stored kernels are labelled
/// with its hash, so it must stay the same in every release.
pub fn processor_features() -> Vec<u32> {
    features()
}

/// Returns the bits of CPUID that stand for instructions. Bits that a hypervisor or a microcode
/// update may change are masked out.
#[cfg(target_arch = "x86_64")]
fn features() -> Vec<u32> {
    use std::arch::x86_64::__cpuid_count;

    let leaf = |leaf: u32, part| {
        let exists = leaf <= __cpuid_count(leaf & 1 << 31, 0).eax;
        let it = __cpuid_count(leaf, part);
        if exists { [it.eax, it.ebx, it.ecx, it.edx] } else { [0; 4] }
    };
    let basic = leaf(1, 0);
    let more = leaf(7, 0);
    let newer = leaf(7, 1);
    let amd = leaf(0x8000_0001, 0);
    // CPUID alone does not show whether the operating system has turned the wide registers on.
    let wide = [is_x86_feature_detected!("avx"), is_x86_feature_detected!("avx512f")];
    let words = [
        basic[2] & 0x76d8_3203,
        more[1],
        more[2],
        more[3] & 0x03c1_412c,
        newer[0],
        newer[3],
        amd[2] & 0x2021_8961,
    ];
    words.into_iter().chain(wide.map(u32::from)).collect()
}

#[cfg(target_arch = "aarch64")]
fn features() -> Vec<u32> {
    macro_rules! detect {
        ($($feature:tt)*) => {
            vec![$(std::arch::is_aarch64_feature_detected!($feature).into()),*]
        };
    }
    detect!("aes" "bf16" "crc" "dotprod" "f32mm" "f64mm" "fcma" "fhm" "flagm" "fp16" "frintts"
        "i8mm" "jsconv" "lse" "lse2" "paca" "rand" "rcpc" "rcpc2" "rdm" "sha2" "sha3" "sm4"
        "sve" "sve2" "sve2-aes" "sve2-bitperm" "sve2-sha3" "sve2-sm4")
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn features() -> Vec<u32> {
    Vec::new()
}
