//! Tests of structs that are passed by value to CUDA C++ and to PTX.

use ebbtide::ErrorKind::LimitExceeded;
use ebbtide::{Arg, Param, Result, Source};
use ebbtide_testkit::assert_fails;

use crate::target::{ONE_THREAD, on_cuda, source};

const PICK: &str = "
    struct Small { unsigned char a[3]; };
    struct Large { unsigned a[999]; };
    __global__ void pick(ebbtide::items items, Small small, unsigned *out, Large large, unsigned k) {
        for (size_t i : items) out[i] = large.a[0] + large.a[998] + small.a[2] * k + i;
    }";

const LAST_WORD: &str = "
    .version 8.0
    .target sm_75
    .address_size 64
    .visible .entry last_word(
        .param .align 4 .b8 words[20],
        .param .u64 out
    )
    {
        .reg .b32 %r<2>;
        .reg .b64 %rd<2>;
        ld.param.u32 %r1, [words+16];
        ld.param.u64 %rd1, [out];
        st.global.u32 [%rd1], %r1;
        ret;
    }";

#[test]
fn structs_reach_cuda_and_ptx_whole() -> Result<()> {
    on_cuda(|client, stream| {
        let large: Vec<u8> = (1..=999).flat_map(u32::to_ne_bytes).collect();
        let pick = client.kernel(source(PICK, "pick"))?;
        let out = stream.zeros::<u32>([2])?;
        let args = (Arg::from_bytes(&[1, 2, 3]), &out, Arg::from_bytes(&large), 10u32);
        stream.launch(&pick, 2, args)?;
        assert_eq!(out.to_vec::<u32>()?, [1030, 1031]);

        // SAFETY: the kernel writes one `u32`, and its array has two.
        let last_word = client.kernel(unsafe { Source::ptx(LAST_WORD) })?;
        assert_eq!(last_word.params(), [20, 8].map(Param::Opaque));
        stream.launch(&last_word, ONE_THREAD, (Arg::from_bytes(&large[..20]), &out))?;
        assert_eq!(out.to_vec::<u32>()?, [5, 1031]);

        let too_large = source("struct S { char a[4097]; }; __global__ void k(S) {}", "k");
        assert_fails(client.kernel(too_large), LimitExceeded, "4097 bytes; the limit is 4096");
        Ok(())
    })
}
