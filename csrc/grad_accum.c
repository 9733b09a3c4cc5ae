/* The coordinator's arithmetic on dense buffers: weighted accumulation, scaling and the outer step. */
#include "backend.h"

void swarm_accumulate(const swarm_backend *backend, float *into, const float *values, size_t n, double weight) {
    fp_mode callers = enter_ieee_mode();
    backend->accumulate(into, values, n, to_fp32(weight));
    leave_ieee_mode(callers);
}

void swarm_scale(const swarm_backend *backend, float *values, size_t n, double factor) {
    fp_mode callers = enter_ieee_mode();
    backend->scale(values, n, to_fp32(factor));
    leave_ieee_mode(callers);
}

void swarm_outer_step(const swarm_backend *backend, float *master, float *momentum, float *merged, size_t n,
                      double keep, double gain, double direct, double carried) {
    fp_mode callers = enter_ieee_mode();
    backend->outer_step(master, momentum, merged, n, outer_rates(keep, gain, direct, carried));
    leave_ieee_mode(callers);
}
