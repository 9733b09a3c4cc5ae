/* Encoding: one thread block reads one codec block once, packs it in shared memory, and writes it to its slot. */
#pragma once

#include "join.cuh"
#include "quantise.cuh"
#include "select.cuh"

struct Inputs {
    const float *values, *minus;
    float *error;
    double decay;
};

/* The packed block is in shared_words(). */
struct Encoder {
    float tile[BLOCK + BLOCK / LANES];
    Selection selection;
    Scales scales;
    uint32_t end; /* of the packed block, in bits */

    /* The padding spreads the threads' runs of ITEMS positions over all memory banks. */
    __device__ float &at(uint32_t position) { return tile[position + position / LANES]; }
};

/* This thread's striped items of what is to be encoded, with zeros past the end. Returns whether one is not finite. */
__device__ inline bool load_items(Inputs in, Block block, float (&items)[ITEMS]) {
    const float *second = in.error ? in.error : in.minus;
    float others[ITEMS], decay = __double2float_rn(in.decay);
#pragma unroll
    for (uint32_t j = 0; j < ITEMS; j++) {
        bool present = striped(j) < (uint32_t)block.n;
        items[j] = present ? in.values[block.start + striped(j)] : 0.0f;
        others[j] = present && second ? second[block.start + striped(j)] : 0.0f;
    }
    uint32_t largest = 0;
#pragma unroll
    for (uint32_t j = 0; j < ITEMS; j++) {
        if (in.error) items[j] = __fadd_rn(__fmul_rn(decay, others[j]), items[j]);
        else if (in.minus) items[j] = __fsub_rn(items[j], others[j]);
        largest = most(largest, key_of(items[j]));
    }
    return largest >= KEY_INFINITE;
}

/* For one warp. Writes the Rice-coded gaps, and returns the bit at which they end. */
__device__ inline uint32_t put_positions(Encoder &e, Fields fields) {
    const uint16_t *marks = e.selection.order + (fields.lists_kept() ? 0 : fields.count);
    uint32_t end = fields.quotients_at;
    for (uint32_t first = 0; first < fields.marks; first += LANES) {
        uint32_t i = first + lane(), gap = 0, length = 0;
        if (i < fields.marks) {
            gap = i == 0 ? marks[0] : marks[i] - marks[i - 1] - 1;
            length = (gap >> fields.rice) + 1;
        }
        Sums lengths = warp_scan(length);
        if (i < fields.marks) {
            put_bits(shared_words(), fields.remainders_at + i * fields.rice, gap & ((1u << fields.rice) - 1));
            put_bits(shared_words(), end + lengths.before + length - 1, 1);
        }
        end += lengths.total;
    }
    return end;
}

/* Writes the codes, and takes what they stand for out of the tile. A thread joins a run of codes into one field, so
 * that few threads contend for a word. */
__device__ inline void put_codes(Encoder &e, Fields fields, uint32_t bits) {
    Quantiser quantiser(bits, e.scales);
    uint32_t run = least((fields.count + THREADS - 1) / THREADS, 32 / bits);
    for (uint32_t first = threadIdx.x * run; first < fields.count; first += THREADS * run) {
        uint32_t codes = 0;
        for (uint32_t j = 0; j < run && first + j < fields.count; j++) {
            float &value = e.at(e.selection.order[first + j]);
            uint32_t code = quantiser.code(value);
            value = __fsub_rn(value, quantiser.value(code));
            codes |= code << j * bits;
        }
        put_bits(shared_words(), fields.codes_at + first * bits, codes);
    }
}

/* Packs a block that keeps something, and returns its length in bytes. */
__device__ inline uint32_t pack(Encoder &e, Fields fields, uint32_t bits, bool has_count) {
    if (warp() == 0) {
        Scales scales = find_scales([&](uint32_t i) { return key_of(e.at(e.selection.order[i])); }, fields.count, bits);
        if (lane() == 0) e.scales = scales;
    } else if (warp() == 1) {
        uint32_t end = put_positions(e, fields);
        if (lane() == 0) e.end = end;
    }
    __syncthreads();
    uint32_t length = (e.end + 7) / 8;
    if (threadIdx.x == THREADS - 1) {
        put_bits(shared_words(), 0, (length - HEADER_BYTES) | (has_count ? fields.count << 16 | HAS_COUNT : 0));
        put_bits(shared_words(), fields.scales_at, bits == 1 ? e.scales.low : e.scales.high << 16 | e.scales.low);
    }
    put_codes(e, fields, bits);
    __syncthreads();
    return length;
}

__device__ inline void encode_blocks(Format format, const Block *blocks, Inputs in, uint32_t *slots,
                                     uint64_t *lengths) {
    Encoder &e = shared_memory<Encoder>();
    Block block = blocks[blockIdx.x];
    uint32_t n = (uint32_t)block.n, k = quota(format, n), bits = format.value_bits;

    float items[ITEMS];
    bool spoilt = load_items(in, block, items);
#pragma unroll
    for (uint32_t j = 0; j < ITEMS; j++) e.at(striped(j)) = items[j];
    for (uint32_t i = threadIdx.x; i < slot_words(bits, n, k); i += THREADS) shared_words()[i] = 0;
    e.selection.bins[threadIdx.x] = 0;
    if (__syncthreads_or(spoilt)) {
        if (threadIdx.x == 0) lengths[blockIdx.x] = NOT_FINITE;
        return;
    }

    uint32_t keys[ITEMS], length = HEADER_BYTES;
#pragma unroll
    for (uint32_t j = 0; j < ITEMS; j++) keys[j] = key_of(e.at(threadIdx.x * ITEMS + j));
    Cut cut = find_cut(e.selection, keys, k);
    if (cut.count > 0) {
        Fields fields(bits, n, cut.count, cut.count < k);
        list_positions(e.selection, keys, cut, n, !fields.lists_kept());
        length = pack(e, fields, bits, cut.count < k);
    }

    for (uint32_t i = threadIdx.x; 4 * i < length; i += THREADS) slots[block.offset / 4 + i] = shared_words()[i];
    if (threadIdx.x == 0) lengths[blockIdx.x] = length;
    if (in.error)
        for (uint32_t i = threadIdx.x; i < n; i += THREADS) in.error[block.start + i] = e.at(i);
}

/* The codec `none`. Its slots have no slack, so they are the payload. */
__device__ inline void encode_exact_blocks(const Block *blocks, Inputs in, uint32_t *out, uint64_t *lengths) {
    Block block = blocks[blockIdx.x];
    float items[ITEMS];
    bool spoilt = __syncthreads_or(load_items(in, block, items));
#pragma unroll
    for (uint32_t j = 0; j < ITEMS; j++) {
        if (striped(j) >= block.n) continue;
        out[block.offset / 4 + striped(j)] = __float_as_uint(items[j]);
        if (in.error) in.error[block.start + striped(j)] = 0.0f;
    }
    if (threadIdx.x == 0) lengths[blockIdx.x] = spoilt ? NOT_FINITE : block.n * sizeof(float);
}
