/* Decoding of payloads that the host has checked, and dense accumulation. One thread block takes one codec block. */
#pragma once

#include "quantise.cuh"

struct Decoder {
    uint32_t ones_totals[WARPS], remainder_totals[WARPS];
    uint16_t marks[BLOCK / 2];
};

/* Adds `weight` times the decoded values to the floats, or assigns them. */
struct Target {
    float *floats;
    double weight;
    bool assigns;
};

__device__ inline float add_weighted(float sum, float weight, float value) {
    return __fadd_rn(sum, __fmul_rn(weight, value));
}

/* The quotients of a valid block end within BLOCK bits, so each thread looks at ITEMS of them. The zeros before the
 * i-th one are the sum of the quotients so far. */
__device__ inline void get_marks(Decoder &d, BitReader reader, Fields fields, uint32_t end) {
    uint32_t own_at = threadIdx.x * ITEMS, at = fields.quotients_at + own_at;
    uint32_t ones = at < end ? reader.get(at, least(ITEMS, end - at)) : 0, own = __popc(ones);
    uint32_t first = block_scan(own, d.ones_totals).before, sum = 0;
    auto remainder = [&](uint32_t i) { return reader.get(fields.remainders_at + i * fields.rice, fields.rice); };
    for (uint32_t i = first; i < first + own; i++) sum += remainder(i);
    sum = block_scan(sum, d.remainder_totals).before;
    for (uint32_t i = first; ones; i++, ones &= ones - 1) {
        sum += remainder(i);
        d.marks[i] = (uint16_t)(((own_at + __ffs(ones) - 1 - i) << fields.rice) + sum + i);
    }
}

/* Where the i-th kept value lies. If the marks are the dropped positions, marks[j] - j kept ones precede the j-th. */
__device__ inline uint32_t kept_position(const Decoder &d, Fields fields, uint32_t i) {
    if (fields.lists_kept()) return d.marks[i];
    uint32_t low = 0, high = fields.marks;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (d.marks[middle] - middle <= i) low = middle + 1;
        else high = middle;
    }
    return i + low;
}

__device__ inline void decode_blocks(Format format, const Block *blocks, const uint32_t *words, Target target) {
    Decoder &d = shared_memory<Decoder>();
    Block block = blocks[blockIdx.x];
    BitReader reader(words, block.offset);
    uint32_t n = (uint32_t)block.n, bits = format.value_bits, header = reader.get(0, 16);
    uint32_t count = header == 0 ? 0 : header & HAS_COUNT ? reader.get(16, 16) : quota(format, n);
    float *into = target.floats + block.start, weight = __double2float_rn(target.weight);
    if (target.assigns && count < n)
        for (uint32_t i = threadIdx.x; i < n; i += THREADS) into[i] = 0.0f;
    if (count == 0) return;

    Fields fields(bits, n, count, header & HAS_COUNT);
    if (count < n) {
        get_marks(d, reader, fields, 8 * (HEADER_BYTES + header % HAS_COUNT));
        __syncthreads();
    }
    uint32_t scales = reader.get(fields.scales_at, scale_bits(bits));
    Quantiser quantiser(bits, {scales & 0xFFFF, scales >> 16, 0});
    for (uint32_t i = threadIdx.x; i < count; i += THREADS) {
        float value = quantiser.value(reader.get(fields.codes_at + i * bits, bits));
        float &place = into[kept_position(d, fields, i)];
        place = target.assigns ? value : add_weighted(place, weight, value);
    }
}

/* Up to BLOCK floats. All loads come before the first store, so that they are in flight together. */
__device__ inline void apply_dense(Target target, uint64_t start, const float *values, uint32_t n) {
    float *into = target.floats + start, weight = __double2float_rn(target.weight), items[ITEMS], sums[ITEMS];
#pragma unroll
    for (uint32_t j = 0; j < ITEMS; j++) {
        items[j] = striped(j) < n ? values[striped(j)] : 0.0f;
        sums[j] = striped(j) < n && !target.assigns ? into[striped(j)] : 0.0f;
    }
#pragma unroll
    for (uint32_t j = 0; j < ITEMS; j++)
        if (striped(j) < n) into[striped(j)] = target.assigns ? items[j] : add_weighted(sums[j], weight, items[j]);
}

__device__ inline void decode_exact_blocks(const Block *blocks, const float *values, Target target) {
    Block block = blocks[blockIdx.x];
    apply_dense(target, block.start, values + block.offset / sizeof(float), (uint32_t)block.n);
}

__device__ inline void accumulate(const float *values, uint64_t n, Target target) {
    uint64_t start = (uint64_t)blockIdx.x * BLOCK;
    apply_dense(target, start, values + start, n - start < BLOCK ? (uint32_t)(n - start) : BLOCK);
}
