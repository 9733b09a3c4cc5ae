/* The sizes that follow from a format, floats as bits, and fields in a stream of words.
 *
 * The *key* of a float is its bits without the sign. Keys order as magnitudes do, with infinities and NaNs on top.
 */
#pragma once

constexpr uint32_t BLOCK = 4096, SHORT_BLOCK_KEEPS = 16;
constexpr uint32_t HEADER_BYTES = 2, COUNT_BYTES = 2, HAS_COUNT = 0x8000;
constexpr uint32_t KEY_MASK = 0x7FFFFFFF, KEY_NORMAL = 0x00800000, KEY_INFINITE = 0x7F800000, BF16_LARGEST = 0x7F7F;

struct Format {
    uint32_t keep;       /* values kept of a whole block, 1 to 4096 */
    uint32_t value_bits; /* 1, 2, 4, 8, 16 or 32 */
};

/* One block of a used tensor: n floats from index `start`, and bytes from `offset`. */
struct Block {
    uint64_t start, n, offset;
};

__device__ inline uint32_t least(uint32_t a, uint32_t b) { return a < b ? a : b; }

__device__ inline uint32_t most(uint32_t a, uint32_t b) { return a > b ? a : b; }

__device__ inline uint32_t quota(Format format, uint32_t n) {
    uint32_t share = (format.keep * n + BLOCK - 1) / BLOCK;
    return n == BLOCK ? share : most(share, least(n, SHORT_BLOCK_KEEPS));
}

__device__ inline uint32_t scale_bits(uint32_t value_bits) {
    return value_bits == 1 ? 16 : value_bits <= 8 ? 32 : 0;
}

/* Words enough for a block of n that keeps up to k. A mark takes at most 11 bits of remainder and a one, and the Rice
 * parameter holds the zeros under 2.1 a mark; all positions together take under 2 bits for each of the n.
 * swarm/codec/cuda.py sizes the slots and the shared memory by the same rule. */
__device__ inline uint32_t slot_words(uint32_t value_bits, uint32_t n, uint32_t k) {
    uint32_t bits = 8 * (HEADER_BYTES + COUNT_BYTES) + scale_bits(value_bits) + k * value_bits + least(15 * k, 2 * n);
    return (bits + 31) / 32;
}

/* Where the fields of a block lie, in bits from its header. Its *marks* are the positions that it lists: the kept ones
 * or the dropped ones, whichever are fewer. */
struct Fields {
    uint32_t count, marks, rice, scales_at, codes_at, remainders_at, quotients_at;

    __device__ Fields(uint32_t value_bits, uint32_t n, uint32_t kept, bool has_count) {
        count = kept;
        marks = least(kept, n - kept);
        rice = 0;
        while (marks > 0 && 12 * (2 * n - marks) > (50 * marks) << rice) rice++;
        scales_at = 8 * (HEADER_BYTES + (has_count ? COUNT_BYTES : 0));
        codes_at = scales_at + scale_bits(value_bits);
        remainders_at = codes_at + kept * value_bits;
        quotients_at = remainders_at + marks * rice;
    }

    __device__ bool lists_kept() const { return marks == count; }
};

__device__ inline uint32_t key_of(float value) { return __float_as_uint(value) & KEY_MASK; }

/* Sets a field in words that were zero, alongside other threads. */
__device__ inline void put_bits(uint32_t *words, uint32_t at, uint32_t field) {
    uint64_t spread = (uint64_t)field << at % 32;
    if ((uint32_t)spread) atomicOr(words + at / 32, (uint32_t)spread);
    if (spread >> 32) atomicOr(words + at / 32 + 1, (uint32_t)(spread >> 32));
}

/* The bits of one block, which may start at any byte. Only the words that hold a field are read. */
struct BitReader {
    const uint32_t *words;
    uint32_t first;

    __device__ BitReader(const uint32_t *payload, uint64_t offset)
        : words(payload + offset / 4), first(offset % 4 * 8) {}

    __device__ uint32_t get(uint32_t at, uint32_t width) const {
        if (width == 0) return 0;
        uint32_t word = (first + at) / 32, shift = (first + at) % 32;
        uint32_t field = words[word] >> shift;
        if (shift + width > 32) field |= words[word + 1] << (32 - shift);
        return field & 0xFFFFFFFFu >> (32 - width);
    }
};
