// Streams as threads, events as places in their queues, and what the tests count and configure.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/ivalue.h>
#include <c10/core/InferenceMode.h>

#include <condition_variable>
#include <deque>
#include <shared_mutex>
#include <thread>

namespace {

using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::IValue, c10::Stream;
using Task = std::function<void()>;
using Lock = std::unique_lock<std::mutex>;
constexpr auto TYPE = c10::DeviceType::KEY;
constexpr int DEVICES = 2, STREAMS = 33;
// Device addresses are not canonical, so host code that follows one crashes.
constexpr uintptr_t FAR = 1ull << 62;

// In the order of `_COUNTS` and `_KNOBS` in the Python package.
enum { KERNELS, SYNCS, D2H_ASYNC, D2H_BLOCKING, H2D_ASYNC, H2D_BLOCKING, D2H_BYTES, H2D_BYTES, PINS, COUNTERS };

std::atomic<int64_t> counts[COUNTERS];

enum { KERNEL_US, COPY_US, FAIL_PINNING, KNOBS };

std::atomic<int64_t> knobs[KNOBS];
std::atomic<bool> has_context[DEVICES];
// Guards `failure` and the tables of memory.
std::mutex state;
// Once a kernel has failed, every later call does, as after an illegal access.
std::string failure;
// Shared by the copies that are under way, which end before a failure is made.
std::shared_mutex is_running;
// What a failed call of the runtime leaves for the next launch of its thread to raise.
thread_local bool has_last_error = false;
thread_local DeviceIndex current_device = 0;
thread_local int64_t current_stream[DEVICES] = {};

void check_device() {
  Lock lock(state);
  TORCH_CHECK(failure.empty(), "simulated kernel failed: ", failure);
}

// While a graph is captured, some calls on any thread spoil it, unless that thread's mode is relaxed.
constexpr int RELAXED = 2;
std::atomic<bool> is_capturing, is_capture_spoilt;
thread_local int capture_mode = 0;

void unsafe_call() {
  if (is_capturing && capture_mode != RELAXED) is_capture_spoilt = true;
}

void nap(int64_t us) {
  if (us) std::this_thread::sleep_for(std::chrono::microseconds(us));
}

// A stream: its tasks run in order on a thread of its own, or are collected into `graph`.
struct Queue {
  std::mutex m;
  std::condition_variable changed;
  std::deque<Task> tasks;
  std::atomic<uint64_t> issued = 0, done = 0;
  std::vector<Task>* graph = nullptr;

  void push(Task task) {
    Lock lock(m);
    if (graph) return graph->push_back(std::move(task));
    if (!issued++) std::thread([this] { run(); }).detach();
    tasks.push_back(std::move(task));
    changed.notify_all();
  }

  void run() {
    c10::InferenceMode mode;
    for (Lock lock(m);; ++done, changed.notify_all()) {
      changed.wait(lock, [&] { return !tasks.empty(); });
      Task task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      try {
        task();
      } catch (const std::exception& e) {
        Lock l(state);
        if (failure.empty()) failure = e.what();
      }
      task = nullptr;
      lock.lock();
    }
  }

  void reach(uint64_t ticket) {
    Lock lock(m);
    changed.wait(lock, [&] { return done >= ticket; });
  }
};

auto* queues = new Queue[DEVICES * STREAMS];

Queue& queue(DeviceIndex d, int64_t id) {
  has_context[d] = true;
  return queues[d * STREAMS + id];
}

Queue& queue(Stream s) { return queue(s.device_index(), s.id()); }

Queue& queue(DeviceIndex d) { return queue(d, current_stream[d]); }

DeviceIndex index(Device d) { return d.has_index() ? d.index() : current_device; }

// An event: a place in a queue.
struct Mark {
  Queue* q;
  uint64_t ticket;

  bool passed() const { return q->done >= ticket; }
};

Mark mark(Queue& q) { return {&q, q.issued}; }

void after(Queue& q, Mark m) {
  if (q.graph && !m.q->graph) is_capture_spoilt = true;
  if (m.q != &q) q.push([m] { m.q->reach(m.ticket); });
}

void host_wait(Mark m) {
  counts[SYNCS]++;
  unsafe_call();
  m.q->reach(m.ticket);
  check_device();
}

}  // namespace
