/* Loops that the compiler vectorises well. Each back end includes this file with its own KERNEL attributes.
 *
 * Vectorising cannot change a result: each float is computed on its own, and reductions are over integers or have
 * their lanes written out.
 */
#include "backend.h"

KERNEL void accumulate(float *into, const float *values, size_t n, float weight) {
    for (size_t i = 0; i < n; i++) into[i] += weight * values[i];
}

KERNEL void scale(float *values, size_t n, float factor) {
    for (size_t i = 0; i < n; i++) values[i] *= factor;
}

KERNEL void outer_step(float *master, float *momentum, float *merged, size_t n, swarm_outer_rates rates) {
    for (size_t i = 0; i < n; i++) {
        float delta = merged[i];
        float moving = rates.keep * momentum[i] + rates.gain * delta;
        momentum[i] = moving;
        master[i] += rates.direct * delta + rates.carried * moving;
        merged[i] = 0;
    }
}

KERNEL void decay_and_step_some(float *restrict master, const float *restrict replica, float *restrict momentum,
                                float *restrict merged, size_t n, float decay, swarm_outer_rates rates) {
    VECTOR_LOOP
    for (size_t i = 0; i < n; i++) {
        float delta = merged[i], decayed = master[i] - decay * (master[i] - replica[i]);
        float moving = rates.keep * momentum[i] + rates.gain * delta;
        momentum[i] = moving;
        master[i] = decayed + (rates.direct * delta + rates.carried * moving);
        merged[i] = 0;
    }
}

KERNEL void decay_and_step(float *master, const float *replica, float *momentum, float *merged, size_t n, float decay,
                           swarm_outer_rates rates) {
    swarm_ahead weights = {(uintptr_t)master, .second = (uintptr_t)replica};
    swarm_ahead moves = {(uintptr_t)momentum, .second = (uintptr_t)merged};
    size_t i = 0;
    for (; i + LINE <= n; i += LINE) {
        fetch_line(&weights, (i + LEAD) * sizeof(float));
        fetch_line(&moves, (i + LEAD) * sizeof(float));
        decay_and_step_some(master + i, replica + i, momentum + i, merged + i, LINE, decay, rates);
    }
    decay_and_step_some(master + i, replica + i, momentum + i, merged + i, n - i, decay, rates);
}

KERNEL double sum_of_squares(const float *values, size_t n) {
    enum { LANES = 16 };
    double lanes[LANES] = {0}, sum = 0;
    size_t i = 0;
    for (; i + LANES <= n; i += LANES)
        for (size_t j = 0; j < LANES; j++) lanes[j] += (double)values[i + j] * values[i + j];
    for (; i < n; i++) sum += (double)values[i] * values[i];
    for (size_t j = 0; j < LANES; j++) sum += lanes[j];
    return sum;
}

KERNEL uint32_t largest_key(const float *values, size_t n) {
    uint32_t largest = 0;
    for (size_t i = 0; i < n; i++) largest = max_u32(largest, key_of(values[i]));
    return largest;
}

KERNEL uint32_t smallest_key(const float *values, size_t n) {
    uint32_t smallest = KEY_MASK;
    for (size_t i = 0; i < n; i++) smallest = min_u32(smallest, key_of(values[i]));
    return smallest;
}
