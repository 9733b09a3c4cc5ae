/* Reads an untrusted payload block by block. A block is copied out before it is checked, so what is used is what was
 * checked. */
#ifndef SWARM_READER_H
#define SWARM_READER_H

#include "format.h"
#include "team.h"

typedef struct {
    const swarm_backend *backend;
    const swarm_format *format;
    const uint8_t *payload;
    size_t length;
    swarm_action action;
    float *into, weight;
    size_t sketch_stride; /* 0 unless `into` is a sketch */
    size_t taken;
    member member;
} decoder;

static inline int skip(decoder *d, size_t length) {
    if (length > d->length - d->taken) return 0;
    d->taken += length;
    return 1;
}

static inline int take(decoder *d, void *bytes, size_t length) {
    if (!skip(d, length)) return 0;
    memcpy(bytes, d->payload + d->taken - length, length);
    return 1;
}

/* Passes over a block that another thread checks. If it does not fit, the fault is that thread's to name, so this
 * one's report is placed after it. */
static inline swarm_status skip_block(decoder *d, size_t n) {
    uint16_t header;
    int fits = is_exact(d->format) ? skip(d, n * sizeof(float))
                                   : take(d, &header, HEADER_BYTES) && skip(d, header & (HAS_COUNT - 1));
    d->member.place += !fits;
    return fits ? SWARM_OK : SWARM_TRUNCATED;
}

static inline swarm_status read_exact_block(decoder *d, size_t n, swarm_kept *kept) {
    if (!take(d, kept->values, n * sizeof(float))) return SWARM_TRUNCATED;
    kept->count = n;
    return d->backend->largest_key(kept->values, n) < KEY_INFINITE ? SWARM_OK : SWARM_BAD_VALUE;
}

static inline swarm_status read_coded_block(decoder *d, size_t n, swarm_kept *kept) {
    uint8_t body[LARGEST_BODY + SLACK];
    uint16_t header, count;
    if (!take(d, &header, HEADER_BYTES)) return SWARM_TRUNCATED;
    kept->count = 0;
    if (header == 0) return SWARM_OK;
    size_t length = header & (HAS_COUNT - 1), counted = header & HAS_COUNT ? COUNT_BYTES : 0;
    if (length > LARGEST_BODY || length < counted) return SWARM_BAD_HEADER;
    if (!take(d, body, length)) return SWARM_TRUNCATED;
    memset(body + length, 0, SLACK);
    kept->count = quota(d->format, n);
    if (header & HAS_COUNT) {
        memcpy(&count, body, COUNT_BYTES);
        if (count == 0 || count >= kept->count) return SWARM_BAD_HEADER;
        kept->count = count;
    }
    return d->backend->unpack(body + counted, length - counted, n, d->format->value_bits, kept);
}

static inline swarm_status read_block(decoder *d, size_t n, swarm_kept *kept) {
    return is_exact(d->format) ? read_exact_block(d, n, kept) : read_coded_block(d, n, kept);
}

static inline void add_block(const decoder *d, const swarm_kept *kept, float *block, size_t n) {
    float weight = d->weight;
    if (kept->count == n) {
        d->backend->accumulate(block, kept->values, n, weight);
        return;
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < kept->count; i++) block[kept->positions[i]] += weight * kept->values[i];
}

/* Checks the format and the bitmap, and moves past it. */
static inline swarm_status read_bitmap(decoder *d) {
    if (!is_valid_format(d->format)) return SWARM_BAD_FORMAT;
    size_t tensors = d->format->tensors;
    d->taken = bytes_for(tensors);
    if (d->taken > d->length) return SWARM_TRUNCATED;
    return tensors % 8 && d->payload[tensors / 8] >> tensors % 8 ? SWARM_BAD_BITMAP : SWARM_OK;
}

static inline int has_tensor(const decoder *d, size_t t) { return d->payload[t / 8] >> t % 8 & 1; }

#endif
