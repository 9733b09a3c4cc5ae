/* Encodes random messages, damages them and decodes them with every back end that this processor has, alone and in
 * teams, from a caller in an odd floating-point mode. All must agree with `scalar` alone in the usual mode.
 * Every buffer is allocated at its exact size, so that AddressSanitizer sees the first byte out of bounds.
 *
 *     fuzz SECONDS SEED [CASES]    case i uses the seed SEED + i; it runs at least CASES, or one
 *
 * The digest that it prints covers every result, and is the same on every processor for the same cases.
 */
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "cases.h"
#include "modes.h"
#include "teams.h"

#ifndef REPLAY
#define REPLAY "csrc/fuzz/run.sh 0"
#endif

enum { MUTANTS = 24 };

static const char *const NAMES[] = {"scalar", "avx2", "avx512", "neon"};
static const swarm_backend *backends[sizeof NAMES / sizeof *NAMES];
static size_t backend_count;
static uint64_t accepted, refused, digest;
static char replay[80];

static void print_replay(int signal_number) {
    (void)signal_number;
    _exit(write(STDERR_FILENO, replay, strlen(replay)) < 0 ? 2 : 1);
}

/* Each step can be undone, so a single wrong word always shows. */
static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 32;
}

static uint64_t mix_bytes(uint64_t hash, const void *bytes, size_t length) {
    for (size_t i = 0; i < length; i++) hash = mix(hash, ((const uint8_t *)bytes)[i]);
    return mix(hash, length);
}

/* The bits of a NaN differ between processors, and are not part of the contract. */
static uint64_t mix_floats(uint64_t hash, const float *values, size_t n) {
    for (size_t i = 0; i < n; i++) hash = mix(hash, key_of(values[i]) > KEY_INFINITE ? KEY_MASK : bits_of(values[i]));
    return hash;
}

/* One way to make the calls on one case. A trial returns a hash of what they gave. */
typedef struct {
    const swarm_backend *backend;
    int in_team;
    const message *m;
    payload p;
    double factor;
} way;

static float *copy_floats(const float *values, size_t n) { return copy_of(values, n * sizeof(float)); }

static uint64_t encode_once(const way *w, const float *minus, float *error) {
    const message *m = w->m;
    size_t capacity = swarm_capacity(&m->format);
    payload out = {allocate(capacity), 0};
    swarm_status status;
    job.kind = ENCODE, job.minus = minus;
    if (w->in_team)
        status = team_encode(w->backend, m, error, w->factor, &out);
    else if (error)
        status = swarm_encode_with_error(w->backend, &m->format, m->used, m->values, error, w->factor, out.bytes,
                                         capacity, &out.length);
    else
        status = swarm_encode(w->backend, &m->format, m->used, m->values, minus, out.bytes, capacity, &out.length);
    REQUIRE(status == SWARM_OK || (status == SWARM_NON_FINITE && (minus || error)));
    uint64_t hash = status ? status : mix_floats(mix_bytes(0, out.bytes, out.length), error, error ? m->size : 0);
    free(out.bytes);
    return hash;
}

/* The passes that also move the weights. They exist only for teams. */
static uint64_t encode_fused(const way *w, int kind, int with_step) {
    const message *m = w->m;
    size_t n = m->size;
    float *weights = copy_floats(m->values, n), *replica = copy_floats(m->others, n);
    swarm_step step = {copy_floats(m->others, n), copy_floats(m->values, n), w->factor, 0.6, 0.2, 0.7, 0.1};
    payload out = {allocate(swarm_capacity(&m->format)), 0};
    job.kind = kind, job.replica = replica, job.step = with_step ? &step : NULL;
    swarm_status status = team_encode(w->backend, m, weights, w->factor, &out);
    REQUIRE(status == SWARM_OK || status == SWARM_NON_FINITE);
    uint64_t hash = mix_bytes(0, out.bytes, status ? 0 : out.length);
    float *written[] = {weights, replica, step.momentum, step.merged};
    for (size_t i = 0; i < 4; i++) {
        if (!status) hash = mix_floats(hash, written[i], n);
        free(written[i]);
    }
    free(out.bytes);
    return hash;
}

static uint64_t try_encoding(const way *w) {
    float *error = copy_floats(w->m->others, w->m->size);
    uint64_t hash = encode_once(w, NULL, NULL);
    hash = mix(hash, encode_once(w, w->m->others, NULL));
    hash = mix(hash, encode_once(w, w->m->values, NULL));
    hash = mix(hash, encode_once(w, NULL, error));
    hash = mix(hash, encode_fused(w, ENCODE_DELTA, 0));
    hash = mix(hash, encode_fused(w, COMMIT, 0));
    hash = mix(hash, encode_fused(w, COMMIT, 1));
    free(error);
    return hash;
}

static swarm_status decode_once(const way *w, swarm_action action, float *into, double *squares) {
    const swarm_format *format = &w->m->format;
    if (w->in_team) return team_decode(w->backend, w->m, w->p, action, into, w->factor, squares);
    if (action == SWARM_CHECK) return swarm_check(w->backend, format, w->p.bytes, w->p.length, squares);
    if (action == SWARM_ASSIGN) return swarm_assign(w->backend, format, w->p.bytes, w->p.length, into);
    return swarm_add(w->backend, format, w->p.bytes, w->p.length, into, w->factor);
}

/* Applying and merging must give what adding gives. `added` is the others plus the payload, if `status` is good. */
static void require_combined(const way *w, swarm_status status, const float *added) {
    const swarm_format *format = &w->m->format;
    size_t n = w->m->size;
    float *replica = copy_floats(w->m->others, n), *weights = copy_floats(w->m->others, n);
    float *merged = copy_floats(w->m->others, n), *into = merged;
    swarm_addend own = {format, w->p.bytes, w->p.length, .weight = w->factor}, addend = own;
    REQUIRE(team_apply(w->backend, w->m, w->p, &own, replica, weights) == status);
    swarm_status merging = SWARM_OK;
    for (size_t t = 0; t < format->tensors && !merging; into += format->sizes[t++])
        merging = swarm_merge(w->backend, &addend, 1, t, into);
    if (!status) {
        REQUIRE(!merging && mix_floats(0, merged, n) == mix_floats(0, added, n));
        swarm_add(w->backend, format, w->p.bytes, w->p.length, replica, w->factor);
        REQUIRE(mix_floats(0, replica, n) == mix_floats(0, weights, n));
    }
    free(replica);
    free(weights);
    free(merged);
}

static uint64_t try_decoding(const way *w) {
    size_t n = w->m->size;
    float *assigned = copy_floats(w->m->others, n), *added = copy_floats(w->m->others, n);
    size_t blocks = 0;
    for (size_t t = 0; t < w->m->format.tensors; t++) blocks += (w->m->format.sizes[t] + BLOCK - 1) / BLOCK;
    double *squares = memset(allocate(blocks * sizeof(double)), 0, blocks * sizeof(double)), total = 0;
    swarm_status status = decode_once(w, SWARM_CHECK, NULL, squares);
    for (size_t i = 0; i < blocks; i++) total += squares[i];
    REQUIRE(decode_once(w, SWARM_ASSIGN, assigned, NULL) == status);
    REQUIRE(decode_once(w, SWARM_ADD, added, NULL) == status);
    require_combined(w, status, added);
    REQUIRE(status != SWARM_OK || (isfinite(total) && w->backend->largest_key(assigned, n) < KEY_INFINITE));
    uint64_t hash = mix_bytes(0, squares, blocks * sizeof(double));
    hash = status ? status : mix_floats(mix_floats(hash, assigned, n), added, n);
    float *sketch = memset(allocate(SWARM_SKETCH * sizeof(float)), 0, SWARM_SKETCH * sizeof(float));
    swarm_status sketched = swarm_sketch(w->backend, &w->m->format, w->p.bytes, w->p.length, 1 + n % 3, sketch);
    REQUIRE(sketched == SWARM_OK || status != SWARM_OK);
    free(sketch);
    free(squares);
    free(assigned);
    free(added);
    return hash;
}

static uint64_t try_arithmetic(const way *w) {
    size_t n = w->m->size;
    float *a = copy_floats(w->m->values, n), *b = copy_floats(w->m->others, n), *c = copy_floats(w->m->values, n);
    swarm_accumulate(w->backend, c, b, n, w->factor);
    swarm_scale(w->backend, c, n, 0.3);
    uint64_t hash = mix_floats(0, c, n);
    swarm_outer_step(w->backend, a, b, c, n, 0.6, w->factor, 0.7, 0.1);
    hash = mix_floats(mix_floats(mix_floats(hash, a, n), b, n), c, n);
    free(a);
    free(b);
    free(c);
    return hash;
}

static void agree(uint64_t (*trial)(const way *), const message *m, payload p) {
    static const double factors[] = {1, -0.5, 0.9, 1.0 / 3, 1e-40};
    way w = {backends[0], 0, m, p, PICK(factors)};
    uint64_t expected = trial(&w), teams = below(UINT64_MAX), state = random_state;
    digest = mix(digest, expected);
    set_mode(ODD_MODE);
    for (size_t b = 0; b < backend_count; b++) {
        w.backend = backends[b], w.in_team = teams >> b & 1;
        REQUIRE(trial(&w) == expected);
        REQUIRE(get_mode() == ODD_MODE);
    }
    set_mode(USUAL_MODE);
    random_state = state; /* the cases must not depend on how many back ends there are */
}

/* Also encodes with an error buffer of zeros, which must send as much, and into too little room, which must fail. */
static payload encode(const swarm_backend *backend, const message *m) {
    const swarm_format *format = &m->format;
    size_t capacity = swarm_capacity(format), length, other;
    uint8_t *out = allocate(capacity);
    float *error = allocate(m->size * sizeof(float));
    REQUIRE(swarm_encode_with_error(backend, format, m->used, m->values, error, 1, out, capacity, &other) == SWARM_OK);
    REQUIRE(swarm_encode(backend, format, m->used, m->values, NULL, out, capacity, &length) == SWARM_OK);
    REQUIRE(length == other);
    payload encoded = {copy_of(out, length), length};
    size_t room = below(length);
    uint8_t *tail = out + capacity - room;
    REQUIRE(swarm_encode(backend, format, m->used, m->values, NULL, tail, room, &other) == SWARM_NO_ROOM);
    free(out);
    free(error);
    return encoded;
}

static swarm_status decode_everywhere(const message *m, payload p) {
    agree(try_decoding, m, p);
    return swarm_check(backends[0], &m->format, p.bytes, p.length, NULL);
}

static void run_case(void) {
    message m = random_message();
    payload valid = encode(backends[below(backend_count)], &m);
    agree(try_encoding, &m, valid);
    agree(try_arithmetic, &m, valid);
    REQUIRE(decode_everywhere(&m, valid) == SWARM_OK);
    size_t length = below(valid.length);
    payload cut = {copy_of(valid.bytes, length), length};
    REQUIRE(decode_everywhere(&m, cut) == SWARM_TRUNCATED);
    for (int i = 0; i < MUTANTS; i++) {
        payload mutant = mutate(&m, valid);
        ++*(decode_everywhere(&m, mutant) == SWARM_OK ? &accepted : &refused);
        free(mutant.bytes);
    }
    free(cut.bytes);
    free(valid.bytes);
    free(m.values);
    free(m.others);
    free(m.used);
    free((void *)m.format.sizes);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3 || argc == 4);
    time_t deadline = time(NULL) + atol(argv[1]);
    uint64_t first = strtoull(argv[2], NULL, 10), seed = first, cases = argc == 4 ? strtoull(argv[3], NULL, 10) : 1;
    signal(SIGABRT, print_replay);
    for (size_t i = 0; i < sizeof NAMES / sizeof *NAMES; i++)
        if ((backends[backend_count] = swarm_backend_named(NAMES[i]))) backend_count++, printf("%s ", NAMES[i]);
    do {
        snprintf(replay, sizeof replay, "replay with: " REPLAY " %" PRIu64 "\n", seed);
        random_state = seed++;
        run_case();
    } while (seed - first < cases || time(NULL) < deadline);
    printf("agree on %" PRIu64 " messages from seed %" PRIu64 "\n", seed - first, first);
    printf("of the damaged payloads, %" PRIu64 " were valid and %" PRIu64 " refused\n", accepted, refused);
    printf("digest %016" PRIx64 "\n", digest);
    return 0;
}
