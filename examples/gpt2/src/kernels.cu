// The kernels of `kernels.rs`, for CUDA.

using ebbtide::items;

__global__ void add(items all, const float *addend, float *x, unsigned period) {
    for (unsigned i : all) x[i] += addend[i % period];
}

__global__ void product(items all, const float4 *x, const float4 *weight, float *out,
                        unsigned inputs, unsigned outputs) {
    const unsigned steps = inputs / 4;
    for (unsigned i : all) {
        const float4 *row = x + i / outputs * steps, *column = weight + i % outputs * steps;
        float sum = 0;
        for (unsigned k = 0; k < steps; k++) {
            const float4 a = row[k], b = column[k];
            sum += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
        }
        out[i] = sum;
    }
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

__global__ void score(items all, const float *queries, const float *keys, float *out,
                      unsigned heads, unsigned each, unsigned seen, unsigned first) {
    for (unsigned i : all) {
        const unsigned row = i / seen, position = i % seen;
        const float *query = queries + row * each;
        const float *key = keys + (position * heads + row % heads) * each;
        float sum = 0;
        for (unsigned k = 0; k < each; k++) sum += query[k] * key[k];
        out[i] = position <= first + row / heads ? sum / sqrtf(each) : -1e30f;
    }
}

__global__ void softmax(items rows, float *scores, unsigned seen) {
    for (unsigned row : rows) {
        float *own = scores + row * seen, top = own[0], total = 0;
        for (unsigned i = 1; i < seen; i++) top = fmaxf(top, own[i]);
        for (unsigned i = 0; i < seen; i++) total += own[i] = __expf(own[i] - top);
        for (unsigned i = 0; i < seen; i++) own[i] /= total;
    }
}

__global__ void mix_values(items all, const float *shares, const float *values, float *out,
                           unsigned heads, unsigned each, unsigned seen) {
    const unsigned width = heads * each;
    for (unsigned i : all) {
        const float *own = shares + i / each * seen, *column = values + i % width;
        float sum = 0;
        for (unsigned at = 0; at < seen; at++) sum += own[at] * column[at * width];
        out[i] = sum;
    }
}
