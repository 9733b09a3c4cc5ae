/* The native codec and the arithmetic on flat buffers. docs/codec.md defines the bytes.
 *
 * No function allocates or keeps state, so any of them may run on several threads at once. Results do not depend on the
 * back end or on the calling thread's floating-point mode. Factors arrive as doubles and are rounded to fp32 in here,
 * because that rounding would depend on the mode too.
 *
 * cffi reads this file with its preprocessor lines removed, so it holds plain declarations only.
 */
#ifndef SWARM_H
#define SWARM_H

#include <stddef.h>
#include <stdint.h>

typedef enum {
    SWARM_OK = 0,
    SWARM_BAD_FORMAT,
    SWARM_NO_ROOM,
    SWARM_NON_FINITE,
    SWARM_TRUNCATED,
    SWARM_TRAILING_BYTES,
    SWARM_BAD_BITMAP,
    SWARM_BAD_HEADER,
    SWARM_BAD_POSITIONS,
    SWARM_BAD_VALUE
} swarm_status;

const char *swarm_status_text(swarm_status status);

/* "scalar", "avx2", "avx512" or "neon". NULL if the name is unknown, or this build or processor cannot run it. */
typedef struct swarm_backend swarm_backend;
const swarm_backend *swarm_backend_named(const char *name);

/* What both ends must agree on. The tensors lie back to back in every float buffer. */
typedef struct {
    const uint64_t *sizes;
    size_t tensors;
    uint32_t keep;       /* values kept of a whole block, 1 to 4096 */
    uint32_t value_bits; /* 1, 2, 4, 8, 16 or 32; 0 for the codec `none`, which sends every float as it is */
} swarm_format;

/* The room that the encoders need, in bytes; 0 for a bad format. */
uint64_t swarm_capacity(const swarm_format *format);

/* Encodes values - minus. `minus` may be NULL; `used` has a byte for each tensor, or is NULL for all of them. */
swarm_status swarm_encode(const swarm_backend *backend, const swarm_format *format, const uint8_t *used,
                          const float *values, const float *minus, uint8_t *out, size_t capacity, size_t *length);

/* error = decay * error + gradient; encodes error; error -= decoded. After a failure `error` is partly updated. */
swarm_status swarm_encode_with_error(const swarm_backend *backend, const swarm_format *format, const uint8_t *used,
                                     const float *gradient, float *error, double decay, uint8_t *out, size_t capacity,
                                     size_t *length);

/* The three decoders are safe on any bytes and agree on which are valid. They may write before they fail.
 * Unless `squares` is NULL it has an entry for each block of the format, and those that are sent get their sum of
 * squares. */
swarm_status swarm_check(const swarm_backend *backend, const swarm_format *format, const uint8_t *payload,
                         size_t length, double *squares);
swarm_status swarm_add(const swarm_backend *backend, const swarm_format *format, const uint8_t *payload, size_t length,
                       float *into, double weight);
swarm_status swarm_assign(const swarm_backend *backend, const swarm_format *format, const uint8_t *payload,
                          size_t length, float *into);

/* Adds a count sketch of every `stride`-th block to the SWARM_SKETCH floats of `sketch`. Each such block goes to an
 * offset and gets a sign that depend on its index alone, so sketches have about the cosines of their payloads. It is
 * safe on any bytes, but does not check the blocks that it passes over. `stride` is at least 1. */
enum { SWARM_SKETCH = 32768 };
swarm_status swarm_sketch(const swarm_backend *backend, const swarm_format *format, const uint8_t *payload,
                          size_t length, size_t stride, float *sketch);

/* Several threads on one payload. Each makes the same swarm_team_ call with the same arguments, and takes pieces until
 * none is left, so one call is enough and a late one is harmless. When all have returned, one more call gives what the
 * functions above would have given. Piece p is the blocks that start at a float in [p * piece, (p + 1) * piece). */
typedef struct {
    uint64_t piece;         /* at least 1 */
    const uint64_t *starts; /* for encoding, from swarm_piece_starts */
    uint64_t *lengths;      /* for encoding, a zero for each piece */
    double *squares;        /* for checking, as in swarm_check */
    /* The rest is the team's own, and starts as zeros. */
    uint64_t taken, fault;
} swarm_team;

/* How many pieces there are, or 0 for a bad format. Unless `starts` is NULL, it gets one entry more than that: where
 * the room of each piece starts in the output, and the capacity. */
uint64_t swarm_piece_starts(const swarm_format *format, uint64_t piece, uint64_t *starts);

/* As swarm_encode if `error` is NULL, else as swarm_encode_with_error. `out` must have swarm_capacity bytes. */
void swarm_team_encode(swarm_team *team, const swarm_backend *backend, const swarm_format *format, const uint8_t *used,
                       const float *values, const float *minus, float *error, double decay, uint8_t *out);
swarm_status swarm_team_encoded(const swarm_team *team, const swarm_format *format, const uint8_t *used, uint8_t *out,
                                size_t *length);

/* The fused passes of an exchange. Each gives the bits of the separate calls, but goes through memory only once. The two
 * that encode end with swarm_team_encoded, and after a failure their floats are partly updated. */

/* Encodes gap = weights - replica, and then weights -= decay * gap. */
void swarm_team_encode_delta(swarm_team *team, const swarm_backend *backend, const swarm_format *format,
                             const uint8_t *used, float *weights, const float *replica, double decay, uint8_t *out);

/* master -= decay * (master - replica), and then as swarm_outer_step. */
typedef struct {
    float *momentum, *merged;
    double decay, keep, gain, direct, carried;
} swarm_step;

/* Takes the step unless it is NULL; encodes master - replica; replica += decoded.
 * With the codec `none` it encodes master, and replica = master. */
void swarm_team_commit(swarm_team *team, const swarm_backend *backend, const swarm_format *format, const uint8_t *used,
                       float *master, float *replica, const swarm_step *step, uint8_t *out);

/* A payload with the factor of its values. `taken` is how far it has been read, and starts at 0. */
typedef struct {
    const swarm_format *format;
    const uint8_t *payload;
    size_t length, taken;
    double weight;
} swarm_addend;

/* replica += commit; weights += commit; weights += own, unless that is NULL. Both formats must have the same sizes.
 * It ends with swarm_team_decoded. */
void swarm_team_apply(swarm_team *team, const swarm_backend *backend, const swarm_addend *commit,
                      const swarm_addend *own, float *replica, float *weights);

/* Adds one tensor of each addend to `into`, which has that tensor's size. The formats must have the same sizes, and
 * calls must come in order for every tensor that any addend has. Safe on any bytes, but blind to trailing ones. */
swarm_status swarm_merge(const swarm_backend *backend, swarm_addend *addends, size_t count, size_t tensor, float *into);

typedef enum { SWARM_CHECK, SWARM_ADD, SWARM_ASSIGN } swarm_action;
void swarm_team_decode(swarm_team *team, const swarm_backend *backend, const swarm_format *format,
                       const uint8_t *payload, size_t length, swarm_action action, float *into, double weight);
swarm_status swarm_team_decoded(const swarm_team *team);

/* into += weight * values */
void swarm_accumulate(const swarm_backend *backend, float *into, const float *values, size_t n, double weight);

/* values *= factor */
void swarm_scale(const swarm_backend *backend, float *values, size_t n, double factor);

/* momentum = keep * momentum + gain * merged; master += direct * merged + carried * momentum; merged = 0 */
void swarm_outer_step(const swarm_backend *backend, float *master, float *momentum, float *merged, size_t n,
                      double keep, double gain, double direct, double carried);

#endif
