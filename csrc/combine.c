/* Adds several payloads to a block while it is in the cache: a round's contributions, or a commit on a worker. */
#include "reader.h"

static decoder decoder_of(const swarm_backend *backend, const swarm_addend *addend) {
    return (decoder){backend, addend->format, addend->payload, addend->length, .weight = to_fp32(addend->weight),
                     .taken = addend->taken};
}

static swarm_status merge_block(const swarm_backend *backend, swarm_addend *addend, size_t tensor, float *into,
                                size_t n) {
    swarm_kept kept;
    decoder d = decoder_of(backend, addend);
    if (!has_tensor(&d, tensor)) return SWARM_OK;
    swarm_status status = read_block(&d, n, &kept);
    if (!status) add_block(&d, &kept, into, n);
    addend->taken = d.taken;
    return status;
}

swarm_status swarm_merge(const swarm_backend *backend, swarm_addend *addends, size_t count, size_t tensor,
                         float *into) {
    fp_mode callers = enter_ieee_mode();
    swarm_status status = SWARM_OK;
    for (size_t i = 0; i < count && !status; i++) {
        decoder d = decoder_of(backend, addends + i);
        status = read_bitmap(&d);
        if (!status && !addends[i].taken) addends[i].taken = d.taken;
    }
    uint64_t size = count ? addends->format->sizes[tensor] : 0;
    for (uint64_t start = 0; start < size && !status; start += BLOCK)
        for (size_t i = 0; i < count && !status; i++)
            status = merge_block(backend, addends + i, tensor, into + start, block_length(size - start));
    leave_ieee_mode(callers);
    return status;
}

/* It asks for no memory ahead, since the processor's own prefetcher measured faster than every such scheme. */
static void add_to_both(const decoder *d, const swarm_kept *kept, float *replica, float *weights, size_t n) {
    if (kept->count == n) {
        add_block(d, kept, replica, n);
        add_block(d, kept, weights, n);
        return;
    }
    float weight = d->weight;
    for (size_t i = 0; i < kept->count; i++) {
        size_t at = kept->positions[i];
        float change = weight * kept->values[i];
        replica[at] += change;
        weights[at] += change;
    }
}

/* `commit` or `own` is NULL if it lacks this tensor. */
static swarm_status apply_block(decoder *commit, decoder *own, float *replica, float *weights, size_t n) {
    swarm_kept kept;
    swarm_status status = SWARM_OK;
    if (commit && !(status = read_block(commit, n, &kept))) add_to_both(commit, &kept, replica, weights, n);
    if (own && !status && !(status = read_block(own, n, &kept))) add_block(own, &kept, weights, n);
    return status;
}

/* As in skip_block, a fault here is its owner's to name, so this member's report is placed after it. */
static swarm_status skip_both(member *m, decoder *commit, decoder *own, size_t n) {
    swarm_status status = own ? skip_block(own, n) : SWARM_OK;
    if (!status && commit) status = skip_block(commit, n);
    m->place += status != SWARM_OK;
    return status;
}

static swarm_status apply_tensors(member *m, decoder *commit, decoder *own, float *replica, float *weights) {
    swarm_status status = read_bitmap(commit);
    if (!status && own) status = read_bitmap(own);
    uint64_t end = 0;
    for (size_t t = 0; t < commit->format->tensors && !status; t++) {
        uint64_t start = end;
        end += commit->format->sizes[t];
        decoder *in_commit = has_tensor(commit, t) ? commit : NULL, *in_own = own && has_tensor(own, t) ? own : NULL;
        for (; start < end && !status && (in_commit || in_own); start += BLOCK) {
            size_t n = block_length(end - start);
            status = is_mine(m, start) ? apply_block(in_commit, in_own, replica + start, weights + start, n)
                                       : skip_both(m, in_commit, in_own, n);
        }
    }
    if (status || (commit->taken == commit->length && (!own || own->taken == own->length))) return status;
    m->place = end;
    return SWARM_TRAILING_BYTES;
}

void swarm_team_apply(swarm_team *team, const swarm_backend *backend, const swarm_addend *commit,
                      const swarm_addend *own, float *replica, float *weights) {
    fp_mode callers = enter_ieee_mode();
    member m = {.team = team};
    decoder of_commit = decoder_of(backend, commit), of_own = decoder_of(backend, own ? own : commit);
    report(&m, apply_tensors(&m, &of_commit, own ? &of_own : NULL, replica, weights));
    leave_ieee_mode(callers);
}
