// The kernels of `kernels.rs`, for Vulkan. An entry point's arguments are the bindings that it
// uses. A launch runs whole workgroups, so it may run more items than were asked for. The extra
// items write out of bounds, and bounds checks discard those writes.

struct Matrix { inputs: u32, outputs: u32 }
struct Norm { width: u32, epsilon: f32 }
struct Heads { count: u32, each: u32, seen: u32 }

@group(0) @binding(0) var<storage, read> x4: array<vec4f>;
@group(0) @binding(1) var<storage, read> weight4: array<vec4f>;
@group(0) @binding(2) var<storage, read> x: array<f32>;
@group(0) @binding(3) var<storage, read> y: array<f32>;
@group(0) @binding(4) var<storage, read> bias: array<f32>;
@group(0) @binding(5) var<storage, read_write> out: array<f32>;
@group(0) @binding(6) var<uniform> matrix: Matrix;
@group(0) @binding(7) var<uniform> norm: Norm;
@group(0) @binding(8) var<uniform> heads: Heads;
@group(0) @binding(9) var<uniform> first: u32;
@group(0) @binding(10) var<uniform> period: u32;

@compute @workgroup_size(64)
fn add(@builtin(global_invocation_id) id: vec3u) {
    out[id.x] += x[id.x % period];
}

@compute @workgroup_size(64)
fn product(@builtin(global_invocation_id) id: vec3u) {
    let steps = matrix.inputs / 4;
    let row = id.x / matrix.outputs * steps;
    let column = id.x % matrix.outputs * steps;
    var sum = vec4f();
    for (var k = 0u; k < steps; k++) {
        sum += x4[row + k] * weight4[column + k];
    }
    out[id.x] = dot(sum, vec4f(1.0));
}

@compute @workgroup_size(32)
fn normalize(@builtin(global_invocation_id) id: vec3u) {
    let start = id.x * norm.width;
    if start >= arrayLength(&out) {
        return;
    }
    var mean = 0.0;
    for (var i = 0u; i < norm.width; i++) {
        mean += x[start + i];
    }
    mean /= f32(norm.width);
    var squares = 0.0;
    for (var i = 0u; i < norm.width; i++) {
        squares += (x[start + i] - mean) * (x[start + i] - mean);
    }
    let scale = inverseSqrt(squares / f32(norm.width) + norm.epsilon);
    for (var i = 0u; i < norm.width; i++) {
        out[start + i] = (x[start + i] - mean) * scale * y[i] + bias[i];
    }
}

@compute @workgroup_size(64)
fn gelu(@builtin(global_invocation_id) id: vec3u) {
    let value = out[id.x];
    // The exponent is capped, because WGSL leaves the result of an overflow undefined.
    let exponent = min(-1.595769 * (value + 0.044715 * value * value * value), 80.0);
    out[id.x] = value / (1.0 + exp(exponent));
}

@compute @workgroup_size(64)
fn score(@builtin(global_invocation_id) id: vec3u) {
    let row = id.x / heads.seen;
    let position = id.x % heads.seen;
    let key = position * heads.count + row % heads.count;
    var sum = 0.0;
    for (var k = 0u; k < heads.each; k++) {
        sum += x[row * heads.each + k] * y[key * heads.each + k];
    }
    out[id.x] = select(-1e30, sum / sqrt(f32(heads.each)), position <= first + row / heads.count);
}

@compute @workgroup_size(32)
fn softmax(@builtin(global_invocation_id) id: vec3u) {
    let start = id.x * period;
    let end = min(start + period, arrayLength(&out));
    var top = out[start];
    for (var i = start; i < end; i++) {
        top = max(top, out[i]);
    }
    var total = 0.0;
    for (var i = start; i < end; i++) {
        out[i] = exp(out[i] - top);
        total += out[i];
    }
    for (var i = start; i < end; i++) {
        out[i] /= total;
    }
}

@compute @workgroup_size(64)
fn mix_values(@builtin(global_invocation_id) id: vec3u) {
    let width = heads.count * heads.each;
    let shares = id.x / heads.each * heads.seen;
    let column = id.x % width;
    var sum = 0.0;
    for (var position = 0u; position < heads.seen; position++) {
        sum += x[shares + position] * y[position * width + column];
    }
    out[id.x] = sum;
}
