// What `torch.accelerator`, `torch.Stream` and `torch.Event` call.
#pragma once

#include "generators.h"
#include "memory.h"

namespace {

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Stream make(Device d, int64_t id) { return Stream(Stream::UNSAFE, Device(TYPE, index(d)), id); }

  c10::DeviceType type() const override { return TYPE; }

  Device exchangeDevice(Device d) const override {
    auto old = getDevice();
    setDevice(d);
    return old;
  }

  Device getDevice() const override { return Device(TYPE, current_device); }

  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < DEVICES, "invalid device ordinal");
    current_device = index(d);
  }

  void uncheckedSetDevice(Device d) const noexcept override { current_device = index(d); }

  DeviceIndex deviceCount() const noexcept override { return DEVICES; }

  Stream getStream(Device d) const override { return make(d, current_stream[index(d)]); }

  Stream getDefaultStream(Device d) const override { return make(d, 0); }

  Stream getNewStream(Device d, int) const override {
    static std::atomic<int> next;
    return make(d, 1 + next++ % (STREAMS - 1));
  }

  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }

  Stream exchangeStream(Stream s) const override {
    return make(s.device(), std::exchange(current_stream[s.device_index()], s.id()));
  }

  bool queryStream(const Stream& s) const override { return mark(queue(s)).passed(); }

  void synchronizeStream(const Stream& s) const override { host_wait(mark(queue(s))); }

  bool isStreamCapturing(const Stream& s) const override { return queues[s.device_index() * STREAMS + s.id()].graph; }

  void record(void** e, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    check_device();
    delete (Mark*)*e;
    *e = new Mark(mark(queue(s)));
  }

  void block(void* e, const Stream& s) const override {
    if (e) after(queue(s), *(Mark*)e);
  }

  bool queryEvent(void* e) const override {
    unsafe_call(), check_device();
    return !e || ((Mark*)e)->passed();
  }

  void synchronizeEvent(void* e) const override {
    if (e) host_wait(*(Mark*)e);
  }

  void destroyEvent(void* e, DeviceIndex) const noexcept override { delete (Mark*)e; }

  void synchronizeDevice(DeviceIndex d) const override {
    d = d < 0 ? current_device : d;
    for (int id = 1; id < STREAMS; id++) queue(d, id).reach(queue(d, id).issued);
    host_wait(mark(queue(d, 0)));
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& s) const override { used_on(data, s); }
};

#ifdef OTHER
struct Hooks final : at::PrivateUse1HooksInterface {
#else
struct Hooks final : at::CUDAHooksInterface {
  bool hasCUDA() const override { return true; }

  DeviceIndex current_device() const override { return ::current_device; }
#endif
  void init() const override {}

  bool isBuilt() const override { return true; }

  bool isAvailable() const override { return true; }

  DeviceIndex deviceCount() const override { return DEVICES; }

  DeviceIndex getCurrentDevice() const override { return ::current_device; }

  bool hasPrimaryContext(DeviceIndex d) const override { return has_context[d]; }

  bool isPinnedPtr(const void* p) const override { return is_pinned(p); }

  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }

  const at::Generator& getDefaultGenerator(DeviceIndex d) const override {
    return defaults[d < 0 ? ::current_device : d];
  }

  at::Generator getNewGenerator(DeviceIndex d) const override { return at::make_generator<Random>(d); }
};

}  // namespace
