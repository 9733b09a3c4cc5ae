/* The inner loops, as one table for each instruction set. Every table gives the same bits. */
#ifndef SWARM_BACKEND_H
#define SWARM_BACKEND_H

#include "ahead.h"
#include "floats.h"
#include "swarm.h"

enum {
    BLOCK = 4096,
    LINE = 16,       /* floats in a cache line, and in the widest vector */
    SPAN = 4 * LINE, /* floats that one word of flags covers */
    LEAD = 8 * SPAN, /* floats between a prefetch within a block and its load */
    SLACK = 64       /* spare entries after a scratch array, so that loops can read and write whole vectors and words */
};

/* Loops run over whole vectors and let padding absorb the excess, since a short tail costs as much as the rest. */
static inline size_t round_up(size_t n, size_t unit) { return (n + unit - 1) & ~(unit - 1); }

/* Keeps a short loop from being unrolled before the vectoriser has seen it. */
#define VECTOR_LOOP _Pragma("GCC unroll 1")

/* What to encode: decay * error + values if there is an error, else values - minus if there is a minus, else values. */
typedef struct {
    const float *values, *minus;
    float *error, decay;
} swarm_inputs;

/* A private copy of one block, with zeros up to a whole SPAN. */
typedef struct {
    _Alignas(64) float values[BLOCK];
    float peaks[BLOCK / 4]; /* the largest magnitude of every four values, a LINE apart */
    size_t n;
    uint32_t largest_key;
} swarm_block;

/* The values that one block keeps, by ascending position. */
typedef struct {
    _Alignas(64) float values[BLOCK + SLACK];
    uint16_t positions[BLOCK + SLACK];
    size_t count;
} swarm_kept;

static inline void pad_with_zeros(swarm_kept *kept) { memset(kept->values + kept->count, 0, SPAN * sizeof(float)); }

typedef struct {
    float keep, gain, direct, carried;
} swarm_outer_rates;

static inline swarm_outer_rates outer_rates(double keep, double gain, double direct, double carried) {
    return (swarm_outer_rates){to_fp32(keep), to_fp32(gain), to_fp32(direct), to_fp32(carried)};
}

struct swarm_backend {
    void (*accumulate)(float *into, const float *values, size_t n, float weight);
    void (*scale)(float *values, size_t n, float factor);
    void (*outer_step)(float *master, float *momentum, float *merged, size_t n, swarm_outer_rates rates);
    void (*decay_and_step)(float *master, const float *replica, float *momentum, float *merged, size_t n, float decay,
                           swarm_outer_rates rates);
    double (*sum_of_squares)(const float *values, size_t n);
    uint32_t (*largest_key)(const float *values, size_t n);

    /* Reads the n inputs from `start` on, and updates the error if there is one. */
    void (*load)(const swarm_inputs *inputs, uint64_t start, size_t n, swarm_ahead *ahead, swarm_block *block);
    /* Keeps the k largest magnitudes of a finite block, or all its normal values if those are fewer. Ties go to the
     * lower position. Overwrites the block's peaks. */
    void (*select)(swarm_block *block, size_t k, swarm_ahead *ahead, swarm_kept *kept);
    /* Writes the body of a block of n that keeps something, and returns its length. `body` needs SLACK spare bytes.
     * Unless `decoded` is NULL, it gets the kept values as a receiver will see them. */
    size_t (*pack)(swarm_kept *kept, size_t n, unsigned bits, swarm_ahead *ahead, uint8_t *body, float *decoded);
    /* Reads kept->count values from an untrusted body, which SLACK zeros must follow. A block that keeps all n gets no
     * positions. */
    swarm_status (*unpack)(const uint8_t *body, size_t length, size_t n, unsigned bits, swarm_kept *kept);
};

extern const swarm_backend swarm_scalar;
#ifdef SWARM_X86
extern const swarm_backend swarm_avx2, swarm_avx512;
#endif
#ifdef SWARM_ARM
extern const swarm_backend swarm_neon;
#endif

#endif
