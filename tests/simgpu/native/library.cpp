// Joins torch's dispatcher, and gives the Python package its functions.
// -DKEY=CUDA takes the empty CUDA slot. -DKEY=PrivateUse1 -DOTHER is some other accelerator.

#include <torch/library.h>

#include "collectives.h"
#include "runtime.h"

namespace {

#define IMPL(space, key, m) TORCH_LIBRARY_IMPL(space, key, m)

IMPL(_, KEY, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&launch>()); }

IMPL(aten, KEY, m) {
  m.impl("empty.memory_format", empty), m.impl("empty_strided", empty_strided), m.impl("resize_", resize_);
  m.impl("copy_", copy_), m.impl("native_dropout", native_dropout), m.impl("record_stream", record_stream);
}

IMPL(c10d, BackendSelect, m) {
  for (auto* name :
       {"allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_", "scatter_", "barrier",
        "allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_", "allreduce_coalesced_"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&collective>());
}
}  // namespace

extern "C" {
void sim_install() {
  c10::impl::registerDeviceGuard(TYPE, new Guard);
  c10::SetAllocator(TYPE, &memory), at::setHostAllocator(TYPE, &pinned_memory);
#ifdef OTHER
  at::RegisterPrivateUse1HooksInterface(new Hooks);
#else
  // `import torch` has made the stub that says "no CUDA", which is nothing but a pointer to its methods.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
#endif
  at::globalContext().lazyInitDevice(TYPE);
}

void sim_default_generator(int64_t d, c10::GeneratorImpl* g) {
  defaults[d] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(g));
}

int64_t sim_device() { return current_device; }

int64_t sim_exchange_device(int64_t d) { return d < 0 ? -1 : std::exchange(current_device, d); }

int64_t sim_stream(int64_t d) { return current_stream[d]; }

void sim_set_stream(int64_t d, int64_t id) { current_device = d, current_stream[d] = id; }

int64_t sim_has_context(int64_t d) { return has_context[d]; }

void sim_sleep(int64_t us) {
  queue(current_device).push([us] { nap(us); });
}

int64_t sim_count(int64_t which) { return counts[which].exchange(0); }

void sim_knob(int64_t which, int64_t value) { knobs[which] = value; }

void sim_resize(c10::StorageImpl* storage, int64_t size) { resize_storage(storage, size); }

int64_t sim_register(uintptr_t at, int64_t size) {
  has_context[current_device] = true, counts[PINS]++;
  unsafe_call();
  if (knobs[FAIL_PINNING]) return has_last_error = true, 2;
  if (is_pinned((void*)at) || is_pinned((void*)(at + size - 1))) return 712;
  Lock lock(state);
  return pinned[at] = size, 0;
}

int64_t sim_unregister(uintptr_t at) {
  unsafe_call();
  has_context[current_device] = true;
  Lock lock(state);
  return pinned.erase(at) ? 0 : 713;
}

int64_t sim_allocated() { return allocated; }

void sim_break() {
  std::unique_lock stopped(is_running);
  Lock lock(state);
  failure = "an illegal memory access";
}

// The stream stands still until `sim_go`, or for half a minute.
std::atomic<int64_t> goes;

void sim_stop() {
  queue(current_device).push([ticket = goes.load()] {
    for (int i = 0; i < 30000 && goes == ticket; i++) nap(1000);
  });
}

void sim_go() { goes++; }

int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(capture_mode, *mode), 0; }

int64_t sim_is_capturing() {
  return queues[current_device * STREAMS + current_stream[current_device]].graph != nullptr;
}

void sim_capture() {
  is_capturing = true, is_capture_spoilt = false;
  queue(current_device).graph = new std::vector<Task>;
}

// Null if the capture was spoilt.
void* sim_end_capture() {
  auto* graph = std::exchange(queue(current_device).graph, nullptr);
  is_capturing = false;
  return is_capture_spoilt ? nullptr : graph;
}

void sim_replay(std::vector<Task>* graph) {
  for (auto& task : *graph) queue(current_device).push(task);
}

void sim_drain() {
  for (int i = 0; i < DEVICES * STREAMS; i++) queues[i].reach(queues[i].issued);
}
}
