/* Walks the used tensors block by block. A block is read from memory once; all else happens in the cache. */
#include "format.h"
#include "team.h"

typedef struct {
    const swarm_backend *backend;
    const swarm_format *format;
    swarm_inputs inputs;
    uint8_t *out;
    size_t capacity, length;
    member member;
    /* For the fused passes. `moved` is the values, which are then writable. */
    float *moved, *replica;
    const swarm_step *step;
    swarm_outer_rates rates;
} encoder;

static swarm_status emit(encoder *e, const void *bytes, size_t length) {
    if (length > e->capacity - e->length) return SWARM_NO_ROOM;
    memcpy(e->out + e->length, bytes, length);
    e->length += length;
    return SWARM_OK;
}

static swarm_status emit_bitmap(encoder *e, const uint8_t *used) {
    swarm_status status = SWARM_OK;
    for (size_t first = 0; first < e->format->tensors && !status; first += 8) {
        uint8_t byte = 0;
        for (size_t t = first; t < first + 8 && t < e->format->tensors; t++) byte |= (!used || used[t]) << t % 8;
        status = emit(e, &byte, 1);
    }
    return status;
}

static swarm_status emit_kept(encoder *e, swarm_kept *kept, size_t n, swarm_ahead *ahead, float *decoded) {
    uint8_t bytes[HEADER_BYTES + LARGEST_BODY + SLACK];
    int has_count = kept->count > 0 && kept->count < quota(e->format, n);
    size_t length = has_count ? COUNT_BYTES : 0;
    uint16_t count = (uint16_t)kept->count;
    memcpy(bytes + HEADER_BYTES, &count, COUNT_BYTES);
    uint8_t *body = bytes + HEADER_BYTES + length;
    if (count > 0) length += e->backend->pack(kept, n, e->format->value_bits, ahead, body, decoded);
    uint16_t header = (uint16_t)(length | (has_count ? HAS_COUNT : 0));
    memcpy(bytes, &header, HEADER_BYTES);
    return emit(e, bytes, HEADER_BYTES + length);
}

/* The n inputs that lie a whole block further on, whichever tensor they belong to. */
static swarm_ahead inputs_ahead(const swarm_inputs *inputs, uint64_t start, size_t n) {
    uintptr_t offset = (start + BLOCK) * sizeof(float);
    const float *second = inputs->error ? inputs->error : inputs->minus;
    return (swarm_ahead){(uintptr_t)inputs->values + offset, second ? (uintptr_t)second + offset : 0, 0,
                         n * sizeof(float)};
}

static void step_block(const encoder *e, uint64_t start, size_t n) {
    float *master = e->moved + start, *momentum = e->step->momentum + start, *merged = e->step->merged + start;
    if (e->inputs.decay == 0) e->backend->outer_step(master, momentum, merged, n, e->rates);
    else e->backend->decay_and_step(master, e->replica + start, momentum, merged, n, e->inputs.decay, e->rates);
}

static swarm_status encode_block(encoder *e, uint64_t start, size_t n) {
    swarm_block block;
    swarm_kept kept;
    swarm_ahead ahead = inputs_ahead(&e->inputs, start, n);
    float *error = e->inputs.error, *replica = e->replica, *decoded = block.values;
    fetch_pages(&ahead, BLOCK * sizeof(float));
    if (e->step) step_block(e, start, n);
    e->backend->load(&e->inputs, start, n, &ahead, &block);
    if (block.largest_key >= KEY_INFINITE) return SWARM_NON_FINITE;
    if (e->moved && !replica && e->inputs.decay != 0)
        e->backend->accumulate(e->moved + start, block.values, n, -e->inputs.decay);
    if (is_exact(e->format)) {
        if (replica) memcpy(replica + start, block.values, n * sizeof(float));
        if (error) memset(error + start, 0, n * sizeof(float));
        return emit(e, block.values, n * sizeof(float));
    }
    e->backend->select(&block, quota(e->format, n), &ahead, &kept);
    swarm_status status = emit_kept(e, &kept, n, &ahead, error || replica ? decoded : NULL);
    fetch_rest(&ahead);
    if (error)
        for (size_t i = 0; i < kept.count; i++) error[start + kept.positions[i]] = kept.values[i] - decoded[i];
    if (replica)
        for (size_t i = 0; i < kept.count; i++) replica[start + kept.positions[i]] += decoded[i];
    return status;
}

/* In a team, each piece goes to its own room in the output. */
static swarm_status encode_if_mine(encoder *e, uint64_t start, size_t n) {
    swarm_team *team = e->member.team;
    if (!team) return encode_block(e, start, n);
    if (!is_mine(&e->member, start)) return SWARM_OK;
    uint64_t p = e->member.piece;
    e->length = team->starts[p] + team->lengths[p];
    e->capacity = team->starts[p + 1];
    swarm_status status = encode_block(e, start, n);
    team->lengths[p] = e->length - team->starts[p];
    return status;
}

static swarm_status encode_tensors(encoder *e, const uint8_t *used, double decay) {
    fp_mode callers = enter_ieee_mode();
    e->inputs.decay = to_fp32(decay);
    const swarm_step *step = e->step;
    if (step) e->rates = outer_rates(step->keep, step->gain, step->direct, step->carried);
    swarm_status status = SWARM_OK;
    uint64_t end = 0;
    for (size_t t = 0; t < e->format->tensors && !status; t++) {
        uint64_t start = end;
        end += e->format->sizes[t];
        if (used && !used[t]) continue;
        for (; start < end && !status; start += BLOCK) status = encode_if_mine(e, start, block_length(end - start));
    }
    leave_ieee_mode(callers);
    return status;
}

static swarm_status encode(encoder *e, const uint8_t *used, double decay, size_t *length) {
    swarm_status status = is_valid_format(e->format) ? emit_bitmap(e, used) : SWARM_BAD_FORMAT;
    if (!status) status = encode_tensors(e, used, decay);
    *length = e->length;
    return status;
}

swarm_status swarm_encode(const swarm_backend *backend, const swarm_format *format, const uint8_t *used,
                          const float *values, const float *minus, uint8_t *out, size_t capacity, size_t *length) {
    encoder e = {backend, format, {values, .minus = minus}, .out = out, .capacity = capacity};
    return encode(&e, used, 0, length);
}

swarm_status swarm_encode_with_error(const swarm_backend *backend, const swarm_format *format, const uint8_t *used,
                                     const float *gradient, float *error, double decay, uint8_t *out, size_t capacity,
                                     size_t *length) {
    encoder e = {backend, format, {gradient, .error = error}, .out = out, .capacity = capacity};
    return encode(&e, used, decay, length);
}

static void encode_in_team(encoder *e, swarm_team *team, const uint8_t *used, double decay) {
    e->member.team = team;
    report(&e->member, is_valid_format(e->format) ? encode_tensors(e, used, decay) : SWARM_BAD_FORMAT);
}

void swarm_team_encode(swarm_team *team, const swarm_backend *backend, const swarm_format *format, const uint8_t *used,
                       const float *values, const float *minus, float *error, double decay, uint8_t *out) {
    encoder e = {backend, format, {values, minus, .error = error}, .out = out};
    encode_in_team(&e, team, used, decay);
}

void swarm_team_encode_delta(swarm_team *team, const swarm_backend *backend, const swarm_format *format,
                             const uint8_t *used, float *weights, const float *replica, double decay, uint8_t *out) {
    encoder e = {backend, format, {weights, .minus = replica}, .out = out, .moved = weights};
    encode_in_team(&e, team, used, decay);
}

void swarm_team_commit(swarm_team *team, const swarm_backend *backend, const swarm_format *format, const uint8_t *used,
                       float *master, float *replica, const swarm_step *step, uint8_t *out) {
    swarm_inputs inputs = {master, .minus = is_exact(format) ? NULL : replica};
    encoder e = {backend, format, inputs, .out = out, .moved = master, .replica = replica, .step = step};
    encode_in_team(&e, team, used, step ? step->decay : 0);
}

swarm_status swarm_team_encoded(const swarm_team *team, const swarm_format *format, const uint8_t *used, uint8_t *out,
                                size_t *length) {
    encoder e = {.format = format, .out = out, .capacity = bytes_for(format->tensors)};
    swarm_status status = team->fault ? first_fault(team) : emit_bitmap(&e, used);
    for (uint64_t p = 0, pieces = piece_count(format, team->piece); p < pieces && !status; p++) {
        if (e.length != team->starts[p]) memmove(out + e.length, out + team->starts[p], team->lengths[p]);
        e.length += team->lengths[p];
    }
    *length = e.length;
    return status;
}
