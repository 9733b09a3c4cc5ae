/* The codec on a CUDA device: the kernels' entry points. docs/codec.md defines the bytes.
 *
 * The build compiles this into PTX, and swarm/codec/cuda.py launches it through the driver. Every parameter is a device
 * address, a uint64_t or a double, so that the caller has no struct to lay out. A thread block has THREADS threads.
 *
 * This has never run on a GPU. The tests compile it with g++ against a shim, and run it on the CPU (docs/cuda.md).
 */
#ifdef __CUDACC__
#include "runtime.cuh"
#endif

#include "decode.cuh"
#include "encode.cuh"

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

/* Encodes `values`, or `values - minus`, or `decay * error + values` and leaves in `error` what was not sent. `minus`
 * and `error` may be null, and one must be. It needs dynamic shared memory for the largest slot. */
KERNEL swarm_encode(const Block *blocks, uint64_t keep, uint64_t value_bits, const float *values, const float *minus,
                    float *error, double decay, uint32_t *slots, uint64_t *lengths) {
    encode_blocks({(uint32_t)keep, (uint32_t)value_bits}, blocks, {values, minus, error, decay}, slots, lengths);
}

KERNEL swarm_encode_exact(const Block *blocks, const float *values, const float *minus, float *error, double decay,
                          uint32_t *out, uint64_t *lengths) {
    encode_exact_blocks(blocks, {values, minus, error, decay}, out, lengths);
}

KERNEL swarm_sum_lengths(uint64_t *offsets, uint64_t count) { sum_lengths(offsets, count); }

KERNEL swarm_join(const Block *blocks, const uint8_t *slots, const uint64_t *offsets, uint8_t *out) {
    join_slots(blocks, slots, offsets, out);
}

/* `words` is a payload that the host has checked, without its bitmap and padded to whole words. */
KERNEL swarm_decode(const Block *blocks, uint64_t keep, uint64_t value_bits, const uint32_t *words, float *into,
                    double weight, uint64_t assigns) {
    decode_blocks({(uint32_t)keep, (uint32_t)value_bits}, blocks, words, {into, weight, assigns != 0});
}

KERNEL swarm_decode_exact(const Block *blocks, const float *values, float *into, double weight, uint64_t assigns) {
    decode_exact_blocks(blocks, values, {into, weight, assigns != 0});
}

/* into += weight * values */
KERNEL swarm_accumulate(float *into, const float *values, uint64_t n, double weight) {
    accumulate(values, n, {into, weight, false});
}
