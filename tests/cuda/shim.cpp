/* Runs a kernel on the CPU, one thread block at a time, with a fibre for each thread.
 *
 * The schedule is as unkind as CUDA allows. Blocks, warps and lanes come in random order, and a warp runs on to its
 * next barrier before another starts, so a missing barrier reads what is not yet written. Shared memory starts as junk
 * and ends at a page that faults. Threads that wait at different barriers or warp calls fail the launch.
 */
#include "shim.h"

#include <fenv.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

Index threadIdx, blockIdx;
void *shim::dynamic_shared;

namespace {

constexpr size_t LANES = 32, MOST_THREADS = 1024, STACK_BYTES = 64 << 10, MOST_SHARED = 48 << 10, FENCE = 64 << 10;

enum class Wait { BARRIER, WARP_CALL, END };

struct Context {
    void *registers[5];
};

struct Fibre {
    Context context;
    bool started;
    Wait wait;
    int line;
    unsigned source;
    uint64_t given, received;
};

std::mutex one_launch;
std::minstd_rand chance;
Fibre fibres[MOST_THREADS];
Context scheduler;
const std::function<void()> *running;
std::string removed_file;
int removed_line;
char *static_end;
size_t static_room; /* what the launch's dynamic shared memory leaves of MOST_SHARED */

/* swapcontext makes a system call each time, so it only starts a fibre, and these switch. */
__attribute__((noipa, no_sanitize_address)) void jump(Context &to) { __builtin_longjmp(to.registers, 1); }

__attribute__((noipa)) void switch_to(Context &to, Context &from) {
    if (!__builtin_setjmp(from.registers)) jump(to);
}

uint64_t wait_for(Wait wait, int line, uint64_t given) {
    Fibre &self = fibres[threadIdx.x];
    self.wait = wait;
    self.line = line;
    self.given = given;
    switch_to(scheduler, self.context);
    return self.received;
}

void fibre_main() {
    for (;;) {
        (*running)();
        wait_for(Wait::END, 0, 0);
    }
}

/* Whole multiples of FENCE, followed by memory that faults. */
char *fenced(size_t bytes) {
    char *start = (char *)mmap(nullptr, bytes + FENCE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + bytes, FENCE, PROT_NONE)) abort();
    return start;
}

__attribute__((noipa)) void start_fibre(unsigned thread) {
    static ucontext_t first;
    static char *stacks[MOST_THREADS];
    if (!stacks[thread]) stacks[thread] = fenced(STACK_BYTES);
    getcontext(&first);
    first.uc_stack = {stacks[thread], 0, STACK_BYTES - thread % 64 * 320}; /* so that they share few cache sets */
    makecontext(&first, fibre_main, 0);
    setcontext(&first);
}

__attribute__((noipa)) void resume(unsigned thread) {
    Fibre &fibre = fibres[threadIdx.x = thread];
    if (fibre.started) return switch_to(fibre.context, scheduler);
    fibre.started = true;
    if (!__builtin_setjmp(scheduler.registers)) start_fibre(thread);
}

std::vector<unsigned> shuffled(size_t count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), chance);
    return order;
}

bool wait_together(const Fibre *first, size_t count) {
    return std::all_of(first, first + count, [&](auto &f) { return f.wait == first->wait && f.line == first->line; });
}

/* Until its next barrier, or its end. */
bool run_warp(unsigned warp) {
    Fibre *lanes = fibres + warp * LANES;
    for (;;) {
        unsigned first = chance() % LANES, stride = chance() % LANES | 1;
        for (unsigned i = 0; i < LANES; i++) resume(warp * LANES + (first + i * stride) % LANES);
        if (!wait_together(lanes, LANES)) return false;
        if (lanes->wait != Wait::WARP_CALL) return true;
        for (unsigned i = 0; i < LANES; i++) lanes[i].received = lanes[lanes[i].source].given;
    }
}

bool run_block(unsigned threads) {
    for (;;) {
        for (unsigned warp : shuffled(threads / LANES))
            if (!run_warp(warp)) return false;
        if (!wait_together(fibres, threads)) return false;
        if (fibres->wait == Wait::END) return true;
        bool any = std::any_of(fibres, fibres + threads, [](auto &f) { return f.given; });
        for (unsigned i = 0; i < threads; i++) fibres[i].received = any;
    }
}

bool run_grid(unsigned blocks, unsigned threads, size_t dynamic_bytes) {
    static char *dynamic_end = fenced(FENCE) + FENCE;
    if (!static_end) static_end = fenced(FENCE) + FENCE;
    shim::dynamic_shared = dynamic_end - dynamic_bytes;
    static_room = MOST_SHARED - dynamic_bytes;
    for (unsigned block : shuffled(blocks)) {
        blockIdx.x = block;
        int junk = (int)(1 + chance() % 255);
        memset(shim::dynamic_shared, junk, dynamic_bytes);
        memset(static_end - static_room, junk, static_room);
        if (!run_block(threads)) return false;
    }
    return true;
}

} // namespace

shim::Outcome shim::run(unsigned blocks, unsigned threads, size_t dynamic_bytes, const std::function<void()> &kernel) {
    if (!blocks || !threads || threads % LANES || threads > MOST_THREADS || dynamic_bytes > MOST_SHARED)
        return Outcome::BAD_SHAPE;
    std::lock_guard<std::mutex> held(one_launch);
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV); /* a GPU keeps denormals, whatever the calling thread does */
    running = &kernel;
    bool ended = run_grid(blocks, threads, dynamic_bytes);
    if (!ended)
        for (Fibre &fibre : fibres) fibre.started = false;
    fesetenv(&callers);
    return ended ? Outcome::DONE : Outcome::DIVERGED;
}

void *shim::static_shared(size_t bytes) {
    if (bytes > static_room) abort();
    return static_end - bytes;
}

bool shim::barrier(bool vote, const char *file, int line) {
    if (line == removed_line && strstr(file, removed_file.c_str())) return vote;
    return wait_for(Wait::BARRIER, line, vote);
}

uint64_t shim::shuffle(unsigned mask, uint64_t value, unsigned source, int line) {
    if (mask != 0xFFFFFFFF) abort(); /* only whole warps are modelled */
    fibres[threadIdx.x].source = source;
    return wait_for(Wait::WARP_CALL, line, value);
}

extern "C" void shim_seed(unsigned seed) { chance.seed(seed); }

extern "C" void shim_remove_barrier(const char *file, int line) {
    removed_file = file;
    removed_line = line;
}
