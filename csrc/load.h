/* The one pass over a block's inputs. Each back end includes this file with its own KERNEL attributes.
 *
 * The copy is what gets checked and encoded, in case another thread is still writing the inputs.
 */
#include "backend.h"

/* `other` is the error or the minus, and `tops` the largest peak so far in each lane. `with_error` is a constant
 * wherever this is inlined. */
KERNEL __attribute__((always_inline)) void load_span(int with_error, const float *values, const float *other,
                                                     float decay, float *restrict out, float *restrict peaks,
                                                     float *restrict tops) {
    VECTOR_LOOP
    for (size_t j = 0; j < LINE; j++) {
        uint32_t peak = 0;
#pragma GCC unroll 4
        for (size_t line = 0; line < SPAN; line += LINE) {
            size_t i = line + j;
            out[i] = with_error ? decay * other[i] + values[i] : values[i] - other[i];
            peak = max_u32(peak, key_of(out[i]));
        }
        peaks[j] = float_of(peak);
        tops[j] = float_of(max_u32(bits_of(tops[j]), peak));
    }
}

/* With no `other`, it subtracts zeros, which changes no finite float, not even -0. */
KERNEL __attribute__((always_inline)) void load_spans(int with_error, const float *values, const float *other,
                                                      float decay, swarm_ahead *ahead, swarm_block *block) {
    static const _Alignas(64) float zeros[SPAN];
    const float *volatile nothing = zeros; /* hidden from GCC, which would turn the loop into calls of memmove */
    const float *from = other ? other : nothing;
    size_t moves = other ? ~(size_t)0 : 0;
    swarm_ahead again = {(uintptr_t)values, .second = (uintptr_t)other};
    float tops[LINE] = {0};
    size_t n = block->n, i = 0;
    for (; i + SPAN <= n; i += SPAN) {
        /* With two inputs memory is the limit, and some of the prefetches for this block will have been dropped. */
        if (other)
            for (size_t j = i; j < i + SPAN; j += LINE) fetch_line(&again, (j + LEAD) * sizeof(float));
        else if (i > 0 && i % (8 * SPAN) == 0)
            fetch_some(ahead);
        load_span(with_error, values + i, from + (i & moves), decay, block->values + i, block->peaks + i / 4, tops);
    }
    if (i < n) {
        float last_values[SPAN] = {0}, last_other[SPAN] = {0};
        memcpy(last_values, values + i, (n - i) * sizeof(float));
        if (other) memcpy(last_other, other + i, (n - i) * sizeof(float));
        load_span(with_error, last_values, last_other, decay, block->values + i, block->peaks + i / 4, tops);
    }
    block->largest_key = largest_key(tops, LINE);
}

KERNEL void load_block(const swarm_inputs *inputs, uint64_t start, size_t n, swarm_ahead *ahead, swarm_block *block) {
    block->n = n;
    if (inputs->error) {
        load_spans(1, inputs->values + start, inputs->error + start, inputs->decay, ahead, block);
        memcpy(inputs->error + start, block->values, n * sizeof(float));
    } else {
        load_spans(0, inputs->values + start, inputs->minus ? inputs->minus + start : NULL, 0, ahead, block);
    }
}
