/* Closes the gaps between encoded blocks, whose lengths are known only once all are packed. */
#pragma once

#include "threads.cuh"

constexpr uint64_t NOT_FINITE = 1ull << 32; /* in place of a block's length; its low half counts no bytes */

struct Summer {
    uint32_t totals[WARPS];
};

/* One thread block turns `count` lengths into offsets, and appends their total and whether any is NOT_FINITE. */
__device__ inline void sum_lengths(uint64_t *offsets, uint64_t count) {
    uint64_t total = 0;
    bool spoilt = false;
    for (uint64_t base = 0; base < count; base += THREADS * ITEMS) {
        uint64_t first = base + threadIdx.x * ITEMS;
        uint32_t lengths[ITEMS], own = 0;
#pragma unroll
        for (uint32_t j = 0; j < ITEMS; j++) {
            uint64_t length = first + j < count ? offsets[first + j] : 0;
            spoilt |= length == NOT_FINITE;
            own += lengths[j] = (uint32_t)length;
        }
        Sums sums = block_scan(own, shared_memory<Summer>().totals);
        uint64_t offset = total + sums.before;
#pragma unroll
        for (uint32_t j = 0; j < ITEMS; j++) {
            if (first + j < count) offsets[first + j] = offset;
            offset += lengths[j];
        }
        total += sums.total;
        spoilt = __syncthreads_or(spoilt);
    }
    if (threadIdx.x == 0) {
        offsets[count] = total;
        offsets[count + 1] = spoilt;
    }
}

__device__ inline void join_slots(const Block *blocks, const uint8_t *__restrict__ slots, const uint64_t *offsets,
                                  uint8_t *__restrict__ out) {
    uint64_t from = blocks[blockIdx.x].offset, to = offsets[blockIdx.x];
    uint32_t length = (uint32_t)(offsets[blockIdx.x + 1] - to);
    for (uint32_t i = threadIdx.x; i < length; i += THREADS) out[to + i] = slots[from + i];
}
