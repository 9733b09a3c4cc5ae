/* A stand-in for NVIDIA's driver: the calls that swarm makes, with the shim's kernels behind them.
 *
 * It keeps the driver's rules. Nothing works before cuInit, a module and a launch need the device's context to be
 * current on the calling thread, and a kernel is found only if the PTX that was loaded has an entry of that name.
 */
#include "shim.h"

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "topk.cu"

namespace {

enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    NOT_INITIALIZED = 3,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    UNSUPPORTED_PTX_VERSION = 222,
    NOT_FOUND = 500,
    LAUNCH_FAILED = 719
};

const std::map<int, const char *> STATUS_TEXTS = {
    {INVALID_VALUE, "invalid argument"},
    {NOT_INITIALIZED, "initialization error"},
    {INVALID_DEVICE, "invalid device ordinal"},
    {INVALID_CONTEXT, "invalid device context"},
    {INVALID_PTX, "a PTX JIT compilation failed"},
    {UNSUPPORTED_PTX_VERSION, "the provided PTX was compiled with an unsupported toolchain."},
    {NOT_FOUND, "named symbol not found"},
    {LAUNCH_FAILED, "threads wait at different barriers or warp calls"},
};

/* From the pointers to a launch's parameters, to what each thread runs. */
using Function = std::function<std::function<void()>(void **)>;

template <typename... Parameters, size_t... I>
Function unpacking(void (*kernel)(Parameters...), std::index_sequence<I...>) {
    return [kernel](void **given) { return std::bind(kernel, *static_cast<Parameters *>(given[I])...); };
}

template <typename... Parameters> Function unpacking(void (*kernel)(Parameters...)) {
    static_assert(((sizeof(Parameters) == 8) && ...), "swarm passes 8 bytes for every parameter");
    return unpacking(kernel, std::index_sequence_for<Parameters...>());
}

#define ENTRY(kernel) {#kernel, unpacking(kernel)}
const std::map<std::string, Function> FUNCTIONS = {
    ENTRY(swarm_encode), ENTRY(swarm_encode_exact), ENTRY(swarm_sum_lengths), ENTRY(swarm_join),
    ENTRY(swarm_decode), ENTRY(swarm_decode_exact), ENTRY(swarm_accumulate),
};

bool is_initialized;
char primary_context;
thread_local std::vector<void *> contexts;
std::string module_text;

bool has_context() { return !contexts.empty() && contexts.back() == &primary_context; }

} // namespace

extern "C" {

double shim_newest_ptx = 8.4; /* as in the drivers of CUDA 12.4 */
void *shim_last_stream;

size_t shim_context_depth() { return contexts.size(); }

int cuInit(unsigned flags) { return (is_initialized |= flags == 0) ? SUCCESS : INVALID_VALUE; }

int cuGetErrorString(int status, const char **text) {
    *text = STATUS_TEXTS.count(status) ? STATUS_TEXTS.at(status) : nullptr;
    return *text ? SUCCESS : INVALID_VALUE;
}

/* A device's handle need not be its ordinal. */
int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal + 7;
    return !is_initialized ? NOT_INITIALIZED : ordinal ? INVALID_DEVICE : SUCCESS;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = &primary_context;
    return device == 7 ? SUCCESS : INVALID_DEVICE;
}

int cuCtxPushCurrent_v2(void *context) {
    contexts.push_back(context);
    return SUCCESS;
}

int cuCtxPopCurrent_v2(void **context) {
    if (contexts.empty()) return INVALID_CONTEXT;
    if (context) *context = contexts.back();
    contexts.pop_back();
    return SUCCESS;
}

int cuModuleLoadData(void **module, const void *image) {
    if (!has_context()) return INVALID_CONTEXT;
    const char *version = strstr(static_cast<const char *>(image), "\n.version ");
    if (!version) return INVALID_PTX;
    if (atof(version + strlen("\n.version ")) > shim_newest_ptx) return UNSUPPORTED_PTX_VERSION;
    *module = &(module_text = static_cast<const char *>(image));
    return SUCCESS;
}

int cuModuleGetFunction(const void **function, void *module, const char *name) {
    if (!has_context()) return INVALID_CONTEXT;
    if (module != &module_text) return INVALID_VALUE;
    if (module_text.find(std::string(".entry ") + name + "(") == std::string::npos) return NOT_FOUND;
    *function = &FUNCTIONS.at(name);
    return SUCCESS;
}

int cuLaunchKernel(const void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **parameters,
                   void **extra) {
    if (!has_context()) return INVALID_CONTEXT;
    if (grid_y != 1 || grid_z != 1 || block_x != THREADS || block_y != 1 || block_z != 1 || extra) return INVALID_VALUE;
    shim_last_stream = stream;
    switch (shim::run(grid_x, block_x, shared_bytes, (*static_cast<const Function *>(function))(parameters))) {
    case shim::Outcome::DONE: return SUCCESS;
    case shim::Outcome::BAD_SHAPE: return INVALID_VALUE;
    default: return LAUNCH_FAILED;
    }
}
}
