/* Walks an untrusted payload. A block is copied out before it is checked, so what is used is what was checked. */
#include "format.h"
#include "team.h"

enum { FETCHING_KEEP = 100 }; /* a block that keeps this many adds to about a third of its cache lines */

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

static int skip(decoder *d, size_t length) {
    if (length > d->length - d->taken) return 0;
    d->taken += length;
    return 1;
}

static int take(decoder *d, void *bytes, size_t length) {
    if (!skip(d, length)) return 0;
    memcpy(bytes, d->payload + d->taken - length, length);
    return 1;
}

/* Passes over a block that another thread checks. If it does not fit, the fault is that thread's to name, so this
 * one's report is placed after it. */
static swarm_status skip_block(decoder *d, size_t n) {
    uint16_t header;
    int fits = is_exact(d->format) ? skip(d, n * sizeof(float))
                                   : take(d, &header, HEADER_BYTES) && skip(d, header & (HAS_COUNT - 1));
    d->member.place += !fits;
    return fits ? SWARM_OK : SWARM_TRUNCATED;
}

static swarm_status read_exact_block(decoder *d, size_t n, swarm_kept *kept) {
    if (!take(d, kept->values, n * sizeof(float))) return SWARM_TRUNCATED;
    kept->count = n;
    return d->backend->largest_key(kept->values, n) < KEY_INFINITE ? SWARM_OK : SWARM_BAD_VALUE;
}

static swarm_status read_block(decoder *d, size_t n, swarm_kept *kept) {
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

static void add_block(const decoder *d, const swarm_kept *kept, float *block, size_t n) {
    float weight = d->weight;
    if (kept->count == n) {
        d->backend->accumulate(block, kept->values, n, weight);
        return;
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < kept->count; i++) block[kept->positions[i]] += weight * kept->values[i];
}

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
    swarm_status status = is_exact(d->format) ? read_exact_block(d, n, &kept) : read_block(d, n, &kept);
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
    if (!is_valid_format(d->format)) return SWARM_BAD_FORMAT;
    size_t tensors = d->format->tensors;
    const uint8_t *bitmap = d->payload;
    d->taken = bytes_for(tensors);
    if (d->taken > d->length) return SWARM_TRUNCATED;
    if (tensors % 8 && bitmap[tensors / 8] >> tensors % 8) return SWARM_BAD_BITMAP;
    swarm_status status = SWARM_OK;
    uint64_t end = 0;
    size_t blocks = 0;
    for (size_t t = 0; t < tensors && !status; t++) {
        uint64_t start = end;
        size_t block = blocks;
        end += d->format->sizes[t];
        blocks += (d->format->sizes[t] + BLOCK - 1) / BLOCK;
        if (!(bitmap[t / 8] >> t % 8 & 1)) continue;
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
