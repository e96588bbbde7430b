// Replaces the parts of torch's C++ that would call the CUDA driver, so that autograd and DistributedDataParallel
// accept pretended GPUs. Each GPU has one stream. See pretend.py.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <new>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace {

c10::DeviceIndex gpu_count = 1;
thread_local c10::DeviceIndex current_gpu = 0;

c10::DeviceIndex exchange(c10::DeviceIndex index) {
  return index < 0 ? current_gpu : std::exchange(current_gpu, index);
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return gpu_count; }
  c10::Device getDevice() const override { return {c10::kCUDA, current_gpu}; }
  c10::Device exchangeDevice(c10::Device device) const override { return {c10::kCUDA, exchange(device.index())}; }
  void setDevice(c10::Device device) const override { exchange(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { exchange(device.index()); }

  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }

  // Everything runs at once, so there is never anything to wait for.
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeStream(const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

// It reports no cuDNN, so torch takes the operators that a CPU has too.
class Hooks final : public at::CUDAHooksInterface {
 public:
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
  int getNumGPUs() const override { return gpu_count; }
  c10::DeviceIndex deviceCount() const override { return gpu_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_gpu; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  std::string showConfig() const override { return "  - Pretended GPUs\n"; }
};

// DistributedDataParallel times its first steps with CUDA events.
class NoTimer final : public c10d::Timer {
 public:
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace

extern "C" void install() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard());
  c10d::TimerRegistry()->Register(
      c10::kCUDA, [](c10::Device) { return std::make_unique<NoTimer>(); }, c10::REGISTRY_PREFERRED);
  // torch creates its hooks once and keeps the pointer, so ours are built in their place. Neither has any data.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
}

extern "C" void set_gpu_count(int count) { gpu_count = count; }

// Makes `index` this thread's current GPU, unless it is negative. Returns the GPU that was current.
extern "C" int exchange_gpu(int index) { return exchange(index); }
