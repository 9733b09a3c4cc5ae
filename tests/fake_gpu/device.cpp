/* Makes `cuda` or `mps` a real device type of a CPU build of torch, with its tensors in host memory.
 *
 * This file has what torch lets only C++ provide: the allocators, the device guard, the hooks and the two operators that
 * allocate. device.py adds every other operator. It replaces objects inside torch, so it suits only the pinned version.
 */
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <bit>
#include <map>
#include <mutex>

/* In bytes. `Usage` in device.py has the same fields. */
struct Usage {
    int64_t live, peak, peak_since_reset, limit;
};

extern "C" {
Usage device_usage = {0, 0, 0, INT64_MAX}, pinned_usage = {0, 0, 0, INT64_MAX};
}

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

c10::DeviceType kind;

Device the_device() { return Device(kind, 0); }

c10::DispatchKey dispatch_key() { return kind == c10::kCUDA ? c10::DispatchKey::CUDA : c10::DispatchKey::MPS; }

/* The blocks of one kind of memory. A new one is full of NaNs, so that reading it before writing shows. */
struct Pool {
    Usage &usage;
    std::mutex mutex;
    std::map<const char *, int64_t> sizes;

    /* Null if it does not fit. */
    void *take(int64_t bytes) {
        std::lock_guard held(mutex);
        if (bytes > usage.limit - usage.live) return nullptr;
        void *block = memset(c10::alloc_cpu(bytes), 0xFF, bytes);
        sizes[static_cast<char *>(block)] = bytes;
        usage.live += bytes;
        usage.peak = std::max(usage.peak, usage.live);
        usage.peak_since_reset = std::max(usage.peak_since_reset, usage.live);
        return block;
    }

    void give_back(void *block) {
        std::lock_guard held(mutex);
        usage.live -= sizes.extract(static_cast<char *>(block)).mapped();
        c10::free_cpu(block);
    }

    bool has(const void *block) {
        std::lock_guard held(mutex);
        return sizes.contains(static_cast<const char *>(block));
    }
};

/* Never destroyed, since tensors may outlive this library's statics. */
Pool &device_pool = *new Pool{device_usage}, &pinned_pool = *new Pool{pinned_usage};

struct Allocator : c10::Allocator {
    void copy_data(void *to, const void *from, size_t bytes) const override { memcpy(to, from, bytes); }
};

struct DeviceAllocator : Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        if (!bytes) return {nullptr, the_device()};
        void *block = device_pool.take(bytes);
        TORCH_CHECK(block || kind == c10::kCUDA, "MPS backend out of memory. Tried to allocate ", bytes, " bytes");
        TORCH_CHECK_WITH(OutOfMemoryError, block, "CUDA out of memory. Tried to allocate ", bytes, " bytes");
        return {block, block, [](void *freed) { device_pool.give_back(freed); }, the_device()};
    }
} device_allocator;

/* As torch's own, it rounds up to a power of two. */
struct PinnedAllocator : Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        void *block = pinned_pool.take(std::bit_ceil(bytes));
        TORCH_CHECK(block, "CUDA error: out of memory");
        return {block, block, [](void *freed) { pinned_pool.give_back(freed); }, Device(c10::kCPU)};
    }
} pinned_allocator;

/* One device with one stream, on which everything has always finished. */
struct Guard : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override { return kind; }
    DeviceIndex deviceCount() const noexcept override { return 1; }
    Device getDevice() const override { return the_device(); }
    Device exchangeDevice(Device) const override { return the_device(); }
    void setDevice(Device) const override {}
    void uncheckedSetDevice(Device) const noexcept override {}
    Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, the_device()); }
    Stream getDefaultStream(Device device) const override { return getStream(device); }
    Stream exchangeStream(Stream stream) const noexcept override { return stream; }
    void record(void **, const Stream &, const DeviceIndex, const c10::EventFlag) const override {}
    void block(void *, const Stream &) const override {}
    bool queryEvent(void *) const override { return true; }
    void synchronizeStream(const Stream &) const override {}
    void synchronizeDevice(const DeviceIndex) const override {}
};

struct Generator : at::CPUGeneratorImpl {
    Generator() { device_ = the_device(); }
};

template <typename Interface> struct Hooks : Interface {
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    DeviceIndex deviceCount() const override { return 1; }
    DeviceIndex getCurrentDevice() const override { return 0; }
    c10::Allocator *getPinnedMemoryAllocator() const override { return &pinned_allocator; }
    bool isPinnedPtr(const void *block) const override { return pinned_pool.has(block); }
    at::Generator getNewGenerator(DeviceIndex) const override { return at::make_generator<Generator>(); }
};

struct CudaHooks : Hooks<at::CUDAHooksInterface> {
    bool hasCUDA() const override { return true; }
};

struct MpsHooks : Hooks<at::MPSHooksInterface> {
    bool hasMPS() const override { return true; }
};

/* torch makes its hooks once and hands out a reference, so ours are built in their place. */
template <typename Ours, typename Theirs> void replace(const Theirs &hooks) {
    static_assert(sizeof(Ours) == sizeof(Theirs));
    new (const_cast<Theirs *>(&hooks)) Ours;
}

c10::ScalarType supported(std::optional<c10::ScalarType> wanted) {
    c10::ScalarType dtype = c10::dtype_or_default(wanted);
    TORCH_CHECK_TYPE(kind != c10::kMPS || dtype != c10::kDouble, "Cannot convert a MPS Tensor to float64 dtype");
    return dtype;
}

at::Tensor empty(c10::IntArrayRef shape, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                 std::optional<Device>, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
    c10::DispatchKeySet keys(dispatch_key());
    return at::detail::empty_generic(shape, &device_allocator, keys, supported(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                         std::optional<c10::Layout>, std::optional<Device>, std::optional<bool>) {
    c10::DispatchKeySet keys(dispatch_key());
    return at::detail::empty_strided_generic(shape, strides, &device_allocator, keys, supported(dtype));
}

/* A CPU tensor on the same memory, which it does not own. */
at::Tensor as_cpu(const at::Tensor &tensor) {
    c10::DataPtr memory(tensor.storage().mutable_data(), Device(c10::kCPU));
    c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(memory));
    c10::DispatchKeySet keys(c10::DispatchKey::CPU);
    at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    return view;
}

} // namespace

/* Once in a process. What it registers stays for good. */
extern "C" void install(bool is_cuda) {
    kind = is_cuda ? c10::kCUDA : c10::kMPS;
    c10::impl::device_guard_impl_registry[static_cast<size_t>(kind)].store(new Guard);
    c10::SetAllocator(kind, &device_allocator);
    if (is_cuda) replace<CudaHooks>(at::detail::getCUDAHooks());
    else replace<MpsHooks>(at::detail::getMPSHooks());

    auto *aten = new torch::Library(torch::Library::IMPL, "aten", dispatch_key(), __FILE__, __LINE__);
    aten->impl("empty.memory_format", TORCH_FN(empty));
    aten->impl("empty_strided", TORCH_FN(empty_strided));
    auto *own = new torch::Library(torch::Library::DEF, "fake_gpu", std::nullopt, __FILE__, __LINE__);
    own->def("as_cpu(Tensor tensor) -> Tensor");
    own->impl("as_cpu", torch::dispatch(dispatch_key(), TORCH_FN(as_cpu)));
}
