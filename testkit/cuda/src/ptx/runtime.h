/* The C code that is put before each translated PTX module: PTX's types, and the loops that run a
   kernel's blocks and threads on one host thread. Every PTX register becomes a u64 that holds the
   bits of a value. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

typedef _Bool pred;
typedef uint8_t u8, b8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
typedef unsigned __int128 u128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;

/* Defines a float type, with as_NAME to read one from its bits and from_NAME for the reverse. */
#define FLOAT(name, type, bits)                                                                    \
    typedef type name;                                                                             \
    static inline name as_##name(bits b) { return (union { bits b; name f; }){.b = b}.f; }         \
    static inline bits from_##name(name f) { return (union { bits b; name f; }){.f = f}.b; }
FLOAT(f32, float, u32)
FLOAT(f64, double, u64)
#ifdef __FLT16_MAX__
FLOAT(f16, _Float16, u16)
#endif

/* One launch, in the layout of `Launch` in mod.rs. As in PTX, nctaid is the size of the grid and
   ntid that of a block. `stop` is the device's sticky error, which ends the kernel early. */
typedef struct {
    u32 nctaid[3], ntid[3], shared_bytes;
    const volatile u32 *stop;
    u8 **params;
} Launch;

/* The states of a GPU thread. They are separate bits, so that those of a block can be combined. */
enum { ENDED, TRAPPED, AT_BARRIER };

/* One GPU thread: tid is its place in its block, and ctaid the block's place in the grid. In a
   kernel with barriers, `own` is its coroutine and `block` the loop that resumes it. `offered`
   is what it passes to another thread in a shuffle. */
typedef struct Thread {
    const Launch *launch;
    u32 tid[3], ctaid[3], offered;
    u8 *shared;
    int (*body)(struct Thread *), state;
    ucontext_t *own, *block;
} Thread;

/* Turns `index` into x, y and z within a box of `size`. */
static inline void place(u32 *position, u64 index, const u32 *size) {
    position[0] = index % size[0];
    position[1] = index / size[0] % size[1];
    position[2] = index / size[0] / size[1];
}

static void barrier(Thread *t) {
    t->state = AT_BARRIER;
    swapcontext(t->own, t->block);
}

/* The thread whose index in the block differs from that of `t` in the bits of `mask`. */
static Thread *partner(Thread *t, u32 mask) {
    const u32 *size = t->launch->ntid;
    u32 index = t->tid[0] + size[0] * (t->tid[1] + size[1] * t->tid[2]);
    return t - index + (index ^ mask);
}

/* Passes a new coroutine its thread, since makecontext can pass only integers. */
static __thread Thread *starting;

static void start(void) {
    Thread *t = starting;
    t->state = t->body(t);
}

/* Runs a block's threads as coroutines, each up to its next barrier in turn. Returns nonzero if one
   of them has trapped. */
static int run_in_steps(Thread first, u32 count) {
    enum { STACK = 32 << 10 };
    ucontext_t block, *contexts = calloc(count, sizeof block);
    Thread *threads = calloc(count, sizeof first);
    u8 *stacks = malloc((size_t)count * STACK);
    for (u32 i = 0; i < count; i++) {
        threads[i] = first;
        threads[i].state = AT_BARRIER, threads[i].own = contexts + i, threads[i].block = &block;
        place(threads[i].tid, i, first.launch->ntid);
        getcontext(contexts + i);
        contexts[i].uc_stack = (stack_t){.ss_sp = stacks + (size_t)i * STACK, .ss_size = STACK};
        contexts[i].uc_link = &block;
        makecontext(contexts + i, start, 0);
    }
    int seen = AT_BARRIER;
    while (seen == AT_BARRIER) {
        seen = ENDED;
        for (u32 i = 0; i < count; i++) {
            if (threads[i].state == AT_BARRIER) starting = threads + i, swapcontext(&block, contexts + i);
            seen |= threads[i].state;
        }
    }
    free(contexts), free(threads), free(stacks);
    return seen & TRAPPED;
}

/* Runs `body` for every thread of every block. Returns nonzero if one of them has trapped. */
static inline __attribute__((always_inline)) int run(const Launch *launch, int (*body)(Thread *),
                                                     u32 static_shared, int has_barriers) {
    const u32 *grid = launch->nctaid, *block = launch->ntid;
    Thread t = {.launch = launch, .body = body, .shared = malloc(static_shared + launch->shared_bytes + 1)};
    int trapped = 0;
    for (u64 index = 0; index < (u64)grid[0] * grid[1] * grid[2] && !trapped && !*launch->stop; index++) {
        place(t.ctaid, index, grid);
        if (has_barriers) {
            trapped = run_in_steps(t, block[0] * block[1] * block[2]);
            continue;
        }
        for (t.tid[2] = 0; t.tid[2] < block[2]; t.tid[2]++)
            for (t.tid[1] = 0; t.tid[1] < block[1]; t.tid[1]++)
                for (t.tid[0] = 0; t.tid[0] < block[0]; t.tid[0]++) trapped |= body(&t);
    }
    free(t.shared);
    return trapped;
}
