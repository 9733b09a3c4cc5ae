/* Teams without threads, so that a seed replays them: in the middle of a block, a member may be interrupted by a new
 * one, which runs to its end before the first goes on. One more comes when all is done. Needs cases.h. */
enum { MOST_INTERRUPTIONS = 3 };

static struct {
    const swarm_backend *real;
    swarm_backend hooked;
    swarm_team team;
    const message *m;
    unsigned interruptions;
    payload bytes;
    const float *minus;
    float *written; /* the error, the weights, or what is decoded into */
    double factor;
    enum { ENCODE, ENCODE_DELTA, COMMIT, DECODE, APPLY } kind;
    swarm_action action;
    float *replica;
    const swarm_step *step;
    const swarm_addend *own;
} job;

static void join_team(void) {
    const message *m = job.m;
    const swarm_format *format = &m->format;
    uint8_t *bytes = job.bytes.bytes;
    swarm_addend commit = {format, bytes, job.bytes.length, .weight = 1};
    switch (job.kind) {
    case ENCODE:
        swarm_team_encode(&job.team, &job.hooked, format, m->used, m->values, job.minus, job.written, job.factor, bytes);
        break;
    case ENCODE_DELTA:
        swarm_team_encode_delta(&job.team, &job.hooked, format, m->used, job.written, job.replica, job.factor, bytes);
        break;
    case COMMIT:
        swarm_team_commit(&job.team, &job.hooked, format, m->used, job.written, job.replica, job.step, bytes);
        break;
    case DECODE:
        swarm_team_decode(&job.team, &job.hooked, format, bytes, job.bytes.length, job.action, job.written, job.factor);
        break;
    case APPLY: swarm_team_apply(&job.team, &job.hooked, &commit, job.own, job.replica, job.written); break;
    }
}

static void perhaps_interrupt(void) {
    if (job.interruptions == 0 || below(2)) return;
    job.interruptions--;
    join_team();
}

static void hooked_load(const swarm_inputs *inputs, uint64_t start, size_t n, swarm_ahead *ahead, swarm_block *block) {
    perhaps_interrupt();
    job.real->load(inputs, start, n, ahead, block);
}

static swarm_status hooked_unpack(const uint8_t *body, size_t length, size_t n, unsigned bits, swarm_kept *kept) {
    perhaps_interrupt();
    return job.real->unpack(body, length, n, bits, kept);
}

static uint32_t hooked_largest_key(const float *values, size_t n) {
    perhaps_interrupt();
    return job.real->largest_key(values, n);
}

static uint64_t random_piece(void) {
    static const uint64_t pieces[] = {1, 50, BLOCK - 1, BLOCK, 2 * BLOCK, UINT64_MAX};
    return PICK(pieces);
}

static void run_team(const swarm_backend *backend, const message *m, payload bytes, float *written, double factor) {
    job.real = backend, job.hooked = *backend, job.m = m, job.bytes = bytes, job.written = written, job.factor = factor;
    job.hooked.load = hooked_load, job.hooked.unpack = hooked_unpack, job.hooked.largest_key = hooked_largest_key;
    job.interruptions = MOST_INTERRUPTIONS;
    join_team();
    join_team();
}

/* The caller has set job.kind to one that encodes, and what that kind reads. */
static swarm_status team_encode(const swarm_backend *backend, const message *m, float *written, double decay,
                                payload *out) {
    uint64_t piece = random_piece(), pieces = swarm_piece_starts(&m->format, piece, NULL);
    uint64_t *starts = allocate((pieces + 1) * sizeof *starts), *lengths = allocate(pieces * sizeof *lengths);
    REQUIRE(swarm_piece_starts(&m->format, piece, starts) == pieces && starts[pieces] == swarm_capacity(&m->format));
    job.team = (swarm_team){piece, starts, .lengths = lengths};
    run_team(backend, m, *out, written, decay);
    swarm_status status = swarm_team_encoded(&job.team, &m->format, m->used, out->bytes, &out->length);
    free(starts);
    free(lengths);
    return status;
}

static swarm_status team_decode(const swarm_backend *backend, const message *m, payload p, swarm_action action,
                                float *into, double weight, double *squares) {
    job.team = (swarm_team){.piece = random_piece(), .squares = squares}, job.kind = DECODE, job.action = action;
    run_team(backend, m, p, into, weight);
    return swarm_team_decoded(&job.team);
}

static swarm_status team_apply(const swarm_backend *backend, const message *m, payload commit, const swarm_addend *own,
                               float *replica, float *weights) {
    job.team = (swarm_team){.piece = random_piece()}, job.kind = APPLY, job.own = own, job.replica = replica;
    run_team(backend, m, commit, weights, 1);
    return swarm_team_decoded(&job.team);
}
