/* What is compiled before the user's source. */

/* On 64-bit Windows, GCC aligns the stack to only 16 bytes, yet moves 32- and 64-byte vectors to and
 * from it with instructions that fault unless the address is aligned to their size. These assembler
 * macros turn each such instruction into its unaligned twin, which is as fast on aligned data. */
#if defined(_WIN64) && defined(__x86_64__) && !defined(__clang__)
__asm__(".irp type, ps, pd\n"
        ".macro vmova\\type operands:vararg\n"
        "vmovu\\type \\operands\n"
        ".endm\n"
        ".endr\n"
        ".irp size, , 32, 64\n"
        ".macro vmovdqa\\size operands:vararg\n"
        "vmovdqu\\size \\operands\n"
        ".endm\n"
        ".endr");
#endif

#ifdef _WIN32
#define EBBTIDE_EXPORT __attribute__((dllexport))
#else
#define EBBTIDE_EXPORT __attribute__((visibility("default")))
#endif

/* The built-in product of matrices, for a kernel whose flags define its name as a macro. Loading the
 * library sets the pointer; see multiply.rs. */
#ifdef ebbtide_multiply
EBBTIDE_EXPORT void (*ebbtide_multiply)(
    __SIZE_TYPE__, __SIZE_TYPE__, __SIZE_TYPE__, __SIZE_TYPE__, _Bool,
    void *, __PTRDIFF_TYPE__, __PTRDIFF_TYPE__,
    const void *, __PTRDIFF_TYPE__, __PTRDIFF_TYPE__,
    const void *, __PTRDIFF_TYPE__, __PTRDIFF_TYPE__) = 0;
#endif
