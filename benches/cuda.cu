extern "C" __global__ void nothing() {}

extern "C" __global__ void next(const unsigned *x, unsigned *out) {
    out[threadIdx.x] = x[threadIdx.x] + 1;
}

// Arithmetic that leaves the memory bus free.
extern "C" __global__ void churn(float *out, unsigned rounds) {
    float x = threadIdx.x;
    for (unsigned i = 0; i < rounds; i++) x = fmaf(x, 0.999f, 0.5f);
    out[threadIdx.x] = x;
}
