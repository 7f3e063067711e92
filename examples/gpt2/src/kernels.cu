// The kernels of `kernels.rs`, for CUDA.

using ebbtide::items;

constexpr unsigned PAGE_TOKENS = 16;

__global__ void add(items all, const float *addend, float *x) {
    for (unsigned i : all) x[i] += addend[i];
}

__global__ void gather(items all, const unsigned *indices, const float *table, float *out,
                       unsigned width) {
    for (unsigned i : all) out[i] = table[indices[i / width] * width + i % width];
}

__global__ void product(items all, const float4 *x, const float4 *weight, float *out,
                        unsigned inputs, unsigned rows) {
    const unsigned steps = inputs / 4;
    for (unsigned i : all) {
        const float4 *row = x + i % rows * steps, *column = weight + i / rows * steps;
        float sum = 0;
        for (unsigned k = 0; k < steps; k++) {
            const float4 a = row[k], b = column[k];
            sum += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
        }
        out[i] = sum;
    }
}

__global__ void transpose_add(items all, const float *x, const float *bias, float *out,
                              unsigned width, unsigned rows) {
    for (unsigned i : all) out[i] = x[i % width * rows + i / width] + bias[i % width];
}

__global__ void normalize(items rows, const float *x, const float *gain, const float *bias,
                          float *out, unsigned width, float epsilon) {
    for (unsigned row : rows) {
        const float *own = x + row * width;
        float mean = 0, squares = 0;
        for (unsigned i = 0; i < width; i++) mean += own[i];
        mean /= width;
        for (unsigned i = 0; i < width; i++) squares += (own[i] - mean) * (own[i] - mean);
        const float scale = 1 / sqrtf(squares / width + epsilon);
        for (unsigned i = 0; i < width; i++)
            out[row * width + i] = (own[i] - mean) * scale * gain[i] + bias[i];
    }
}

__global__ void gelu(items all, float *x) {
    for (unsigned i : all) x[i] /= 1 + __expf(-1.595769f * (x[i] + 0.044715f * x[i] * x[i] * x[i]));
}

__global__ void store(items all, const unsigned *slots, const float *projected, float *cache,
                      unsigned width, unsigned rows) {
    for (unsigned slot : all) {
        for (unsigned row = 0; row < rows; row++) {
            if (slots[row] != slot) continue;
            for (unsigned i = 0; i < 2 * width; i++)
                cache[slot * 2 * width + i] = projected[(row * 3 + 1) * width + i];
        }
    }
}

static __device__ __forceinline__ unsigned slot_of(const unsigned *pages, unsigned position) {
    return pages[position / PAGE_TOKENS] + position % PAGE_TOKENS;
}

__global__ void score(items all, const unsigned *positions, const unsigned *tables,
                      const float *projected, const float *cache, float *out, unsigned heads,
                      unsigned each, unsigned span) {
    for (unsigned i : all) {
        const unsigned row = i / span / heads;
        const unsigned head = i / span % heads;
        const unsigned position = i % span;
        if (position > positions[row]) continue;
        const unsigned slot = slot_of(tables + row * span / PAGE_TOKENS, position);
        const float *query = projected + (row * 3 * heads + head) * each;
        const float *key = cache + (slot * 2 * heads + head) * each;
        float sum = 0;
        for (unsigned k = 0; k < each; k++) sum += query[k] * key[k];
        out[i] = sum / sqrtf(each);
    }
}

__global__ void softmax(items all, const unsigned *positions, float *scores, unsigned heads,
                        unsigned span) {
    for (unsigned head_row : all) {
        const unsigned seen = positions[head_row / heads] + 1;
        float *own = scores + head_row * span, top = own[0], total = 0;
        for (unsigned i = 1; i < seen; i++) top = fmaxf(top, own[i]);
        for (unsigned i = 0; i < seen; i++) total += own[i] = __expf(own[i] - top);
        for (unsigned i = 0; i < seen; i++) own[i] /= total;
    }
}

__global__ void mix_values(items all, const unsigned *positions, const unsigned *tables,
                           const float *shares, const float *cache, float *out, unsigned heads,
                           unsigned each, unsigned span) {
    const unsigned width = heads * each;
    for (unsigned i : all) {
        const unsigned row = i / width;
        const unsigned *pages = tables + row * span / PAGE_TOKENS;
        const float *own = shares + i / each * span;
        const float *column = cache + width + i % width;
        float sum = 0;
        for (unsigned at = 0; at <= positions[row]; at++)
            sum += own[at] * column[slot_of(pages, at) * 2 * width];
        out[i] = sum;
    }
}
