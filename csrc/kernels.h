/* Everything that the back ends share. A back end defines KERNEL and VECTOR_BYTES, includes this file, and
 * defines the four filters below. Every floor is a normal key, so the zeros that pad an array never pass. */
#include "backend.h"

/* Bit i is set if the key of value i, of a SPAN, is at least `floor`. */
KERNEL uint64_t flag_at_least(const float *values, uint32_t floor);
/* n is a multiple of LINE. */
KERNEL size_t count_at_least(const float *values, size_t n, uint32_t floor);
/* Drops the kept values whose key is under `floor`. They must be padded with zeros. */
KERNEL void narrow(swarm_kept *kept, uint32_t floor);
/* Lists the set bits of `length` bytes, which zeros must follow up to a whole word, and returns how many there are.
 * Writes up to SLACK entries of junk after them. */
KERNEL size_t list_ones(const uint8_t *bytes, size_t length, uint16_t *ones);

#include "block.h"
#include "load.h"
#include "select.h"

#define KERNEL_TABLE                                                                                                   \
    {                                                                                                                  \
        .accumulate = accumulate, .scale = scale, .outer_step = outer_step, .decay_and_step = decay_and_step,          \
        .sum_of_squares = sum_of_squares, .largest_key = largest_key, .load = load_block, .select = select_largest,    \
        .pack = pack, .unpack = unpack,                                                                                \
    }
