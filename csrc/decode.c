/* Checks, adds, assigns or sketches one payload. */
#include "reader.h"

enum { FETCHING_KEEP = 100 }; /* a block that keeps this many adds to about a third of its cache lines */

static void assign_block(const swarm_kept *kept, float *block, size_t n) {
    if (kept->count == n) {
        memcpy(block, kept->values, n * sizeof(float));
        return;
    }
    memset(block, 0, n * sizeof(float));
    for (size_t i = 0; i < kept->count; i++) block[kept->positions[i]] = kept->values[i];
}

static swarm_status decode_block(decoder *d, size_t block, uint64_t start, size_t n) {
    swarm_kept kept;
    double *squares = d->member.team->squares;
    if (d->action == SWARM_ADD) {
        /* Up to half of the floats can arrive while the block is unpacked. */
        swarm_ahead target = {(uintptr_t)(d->into + start), .bytes = n * sizeof(float)};
        fetch_pages(&target, BLOCK * sizeof(float));
        if (d->format->keep >= FETCHING_KEEP)
            for (size_t i = 0; i < target.bytes / 2; i += LINE_BYTES) fetch_line(&target, i);
    }
    swarm_status status = read_block(d, n, &kept);
    if (status) return status;
    switch (d->action) {
    case SWARM_CHECK:
        if (squares) squares[block] = d->backend->sum_of_squares(kept.values, kept.count);
        break;
    case SWARM_ADD: add_block(d, &kept, d->into + start, n); break;
    case SWARM_ASSIGN: assign_block(&kept, d->into + start, n); break;
    }
    return SWARM_OK;
}

/* Two rounds of multiplying and shifting, so that blocks at equal distances land at unequal ones. */
static uint32_t scatter(size_t block) {
    uint32_t hash = ((uint32_t)block + 1) * 0x9E3779B1u;
    hash = (hash ^ hash >> 15) * 0x85EBCA6Bu;
    return hash ^ hash >> 13;
}

static swarm_status sketch_block(decoder *d, size_t block, size_t n) {
    if (block % d->sketch_stride) return skip_block(d, n);
    uint32_t hash = scatter(block);
    d->weight = hash & 1 ? -1.0f : 1.0f;
    return decode_block(d, block, (hash >> 1) % (SWARM_SKETCH - BLOCK + 1), n);
}

static swarm_status decode_tensors(decoder *d) {
    swarm_status status = read_bitmap(d);
    uint64_t end = 0;
    size_t blocks = 0;
    for (size_t t = 0; t < d->format->tensors && !status; t++) {
        uint64_t start = end;
        size_t block = blocks;
        end += d->format->sizes[t];
        blocks += (d->format->sizes[t] + BLOCK - 1) / BLOCK;
        if (!has_tensor(d, t)) continue;
        for (; start < end && !status; start += BLOCK, block++) {
            size_t n = block_length(end - start);
            if (d->sketch_stride) status = sketch_block(d, block, n);
            else status = is_mine(&d->member, start) ? decode_block(d, block, start, n) : skip_block(d, n);
        }
    }
    if (status || d->taken == d->length) return status;
    d->member.place = end;
    return SWARM_TRAILING_BYTES;
}

void swarm_team_decode(swarm_team *team, const swarm_backend *backend, const swarm_format *format,
                       const uint8_t *payload, size_t length, swarm_action action, float *into, double weight) {
    fp_mode callers = enter_ieee_mode();
    decoder d = {backend, format, payload, length, action, into, to_fp32(weight), .member = {.team = team}};
    report(&d.member, decode_tensors(&d));
    leave_ieee_mode(callers);
}

swarm_status swarm_team_decoded(const swarm_team *team) { return first_fault(team); }

static swarm_status decode_alone(const swarm_backend *backend, const swarm_format *format, const uint8_t *payload,
                                 size_t length, swarm_action action, float *into, double weight, double *squares) {
    swarm_team team = {.piece = UINT64_MAX, .squares = squares};
    swarm_team_decode(&team, backend, format, payload, length, action, into, weight);
    return swarm_team_decoded(&team);
}

swarm_status swarm_check(const swarm_backend *backend, const swarm_format *format, const uint8_t *payload,
                         size_t length, double *squares) {
    return decode_alone(backend, format, payload, length, SWARM_CHECK, NULL, 0, squares);
}

swarm_status swarm_add(const swarm_backend *backend, const swarm_format *format, const uint8_t *payload, size_t length,
                       float *into, double weight) {
    return decode_alone(backend, format, payload, length, SWARM_ADD, into, weight, NULL);
}

swarm_status swarm_assign(const swarm_backend *backend, const swarm_format *format, const uint8_t *payload,
                          size_t length, float *into) {
    return decode_alone(backend, format, payload, length, SWARM_ASSIGN, into, 0, NULL);
}

swarm_status swarm_sketch(const swarm_backend *backend, const swarm_format *format, const uint8_t *payload,
                          size_t length, size_t stride, float *sketch) {
    swarm_team alone = {.piece = UINT64_MAX};
    fp_mode callers = enter_ieee_mode();
    decoder d = {backend, format, payload, length, SWARM_ADD, sketch, 1, stride, .member = {.team = &alone}};
    swarm_status status = decode_tensors(&d);
    leave_ieee_mode(callers);
    return status;
}
