// The kernels of `kernels.rs`, for Vulkan. An entry point's arguments are the bindings that it
// uses. A launch runs whole workgroups, so it may run more items than were asked for. The extra
// items write out of bounds, and bounds checks discard those writes.

const PAGE_TOKENS = 16u;

struct Matrix { width: u32, rows: u32 }
struct Norm { width: u32, epsilon: f32 }
struct Heads { count: u32, each: u32, span: u32 }
struct Scores { heads: u32, span: u32 }

@group(0) @binding(0) var<storage, read> indices: array<u32>;
@group(0) @binding(1) var<storage, read> tables: array<u32>;
@group(0) @binding(2) var<storage, read> x4: array<vec4f>;
@group(0) @binding(3) var<storage, read> weight4: array<vec4f>;
@group(0) @binding(4) var<storage, read> x: array<f32>;
@group(0) @binding(5) var<storage, read> y: array<f32>;
@group(0) @binding(6) var<storage, read> bias: array<f32>;
@group(0) @binding(7) var<storage, read_write> out: array<f32>;
@group(0) @binding(8) var<uniform> matrix: Matrix;
@group(0) @binding(9) var<uniform> norm: Norm;
@group(0) @binding(10) var<uniform> heads: Heads;
@group(0) @binding(11) var<uniform> scores: Scores;
@group(0) @binding(12) var<uniform> table_width: u32;

@compute @workgroup_size(64)
fn add(@builtin(global_invocation_id) id: vec3u) {
    out[id.x] += x[id.x];
}

@compute @workgroup_size(64)
fn gather(@builtin(global_invocation_id) id: vec3u) {
    out[id.x] = x[indices[id.x / table_width] * table_width + id.x % table_width];
}

@compute @workgroup_size(64)
fn product(@builtin(global_invocation_id) id: vec3u) {
    let steps = matrix.width / 4;
    let row = id.x % matrix.rows * steps;
    let column = id.x / matrix.rows * steps;
    var sum = vec4f();
    for (var k = 0u; k < steps; k++) {
        sum += x4[row + k] * weight4[column + k];
    }
    out[id.x] = dot(sum, vec4f(1.0));
}

@compute @workgroup_size(64)
fn transpose_add(@builtin(global_invocation_id) id: vec3u) {
    let column = id.x % matrix.width;
    out[id.x] = x[column * matrix.rows + id.x / matrix.width] + bias[column];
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

@compute @workgroup_size(32)
fn store(@builtin(global_invocation_id) id: vec3u) {
    var row = 0u;
    while row < matrix.rows && indices[row] != id.x {
        row++;
    }
    if row == matrix.rows {
        return;
    }
    for (var i = 0u; i < 2 * matrix.width; i++) {
        out[id.x * 2 * matrix.width + i] = x[(row * 3 + 1) * matrix.width + i];
    }
}

fn slot_of(row: u32, position: u32) -> u32 {
    return tables[(row * heads.span + position) / PAGE_TOKENS] + position % PAGE_TOKENS;
}

// In the kernels from here on, `indices` has each row's position, and `y` is the cache.

@compute @workgroup_size(64)
fn score(@builtin(global_invocation_id) id: vec3u) {
    let row = id.x / heads.span / heads.count;
    let head = id.x / heads.span % heads.count;
    let position = id.x % heads.span;
    if position > indices[row] {
        return;
    }
    let query = (row * 3 * heads.count + head) * heads.each;
    let key = (slot_of(row, position) * 2 * heads.count + head) * heads.each;
    var sum = 0.0;
    for (var k = 0u; k < heads.each; k++) {
        sum += x[query + k] * y[key + k];
    }
    out[id.x] = sum / sqrt(f32(heads.each));
}

@compute @workgroup_size(32)
fn softmax(@builtin(global_invocation_id) id: vec3u) {
    let start = id.x * scores.span;
    let end = min(start + indices[id.x / scores.heads] + 1, arrayLength(&out));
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
    let row = id.x / width;
    let shares = id.x / heads.each * heads.span;
    var sum = 0.0;
    for (var position = 0u; position <= indices[row]; position++) {
        sum += x[shares + position] * y[(slot_of(row, position) * 2 + 1) * width + id.x % width];
    }
    out[id.x] = sum;
}
