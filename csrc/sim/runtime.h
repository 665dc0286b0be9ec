// What PyTorch asks of any accelerator: memory, a current device, streams and generators.

#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <cstring>

#include "hollow.h"

namespace pypto_ops::sim {

constexpr c10::DeviceType kNpu = c10::DeviceType::PrivateUse1;
// A second device exposes code that assumes index 0.
constexpr c10::DeviceIndex kDeviceCount = 2;

inline thread_local c10::DeviceIndex current_index = 0;

inline c10::Device npu(c10::DeviceIndex index = -1) {
  return {kNpu, index < 0 ? current_index : index};
}

struct Allocator final : c10::Allocator {
  // Fresh memory reads as NaN, so an element that a kernel never wrote cannot pass by luck. The
  // limit keeps the pages of a huge tensor untouched.
  static constexpr size_t kPoisonedBytes = 16 << 20;

  c10::DataPtr allocate(size_t bytes) override {
    if (hollow::is_on) {
      return hollow::allocate(bytes, npu());
    }
    void* data = c10::alloc_cpu(bytes);
    std::fill_n(static_cast<unsigned char*>(data), std::min(bytes, kPoisonedBytes), 0xff);
    return {data, data, &c10::free_cpu, npu()};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

// All work is done by the time a call returns, so streams and events have nothing to wait for.
struct DeviceGuard final : c10::impl::NoOpDeviceGuardImpl<kNpu> {
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  c10::Device getDevice() const override { return npu(); }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDeviceCount, "there is no ", device, ": the simulator has ",
                static_cast<int>(kDeviceCount), " devices");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_index = npu(device.index()).index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = npu();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, npu(device.index()));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void synchronizeDevice(c10::DeviceIndex) const override {}

  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};

// A CPU generator under the device's name; the fallback unwraps it.
class Generator final : public c10::GeneratorImpl {
 public:
  Generator(c10::Device device, at::Generator host)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host_(std::move(host)) {}

  const at::Generator& host() const { return host_; }

  void set_current_seed(uint64_t seed) override { host_.set_current_seed(seed); }
  uint64_t current_seed() const override { return host_.current_seed(); }
  uint64_t seed() override { return host_.seed(); }
  void set_offset(uint64_t offset) override { host_.set_offset(offset); }
  uint64_t get_offset() const override { return host_.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host_.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host_.unsafeGetGeneratorImpl()->get_state();
  }

 private:
  Generator* clone_impl() const override { return new Generator(device(), host_.clone()); }

  at::Generator host_;
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDeviceCount; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }

  // Ops with no generator argument (dropout) draw from the CPU's default, so all ops do.
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    static const auto shared =
        at::make_generator<Generator>(npu(0), at::detail::getDefaultCPUGenerator());
    return shared;
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(npu(index), at::detail::createCPUGenerator());
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    const c10::DeviceGuard guard(storage.device());
    c10::DataPtr resized = storage.allocator()->allocate(bytes);
    if (const size_t kept = std::min(bytes, storage.nbytes())) {
      std::memcpy(resized.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(bytes);
  }
};

}  // namespace pypto_ops::sim
