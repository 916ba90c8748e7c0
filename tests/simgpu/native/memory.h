// Device memory and pinned host memory.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include <bit>
#include <map>

#include "streams.h"

namespace {

// As torch's caching allocator: a freed block goes at once to the next allocation on the stream it was made on.
struct Block {
  void* data;
  size_t size;
  Queue* home;
  bool in_graph;
  std::vector<Queue*> users;
  std::vector<Mark> busy;
};

auto& pools = *new std::map<std::pair<Queue*, size_t>, std::vector<Block*>>;

Block* take_idle(std::vector<Block*>& pool) {
  auto idle = std::find_if(pool.rbegin(), pool.rend(), [](Block* b) {
    return std::all_of(b->busy.begin(), b->busy.end(), [](Mark m) { return m.passed(); });
  });
  if (idle == pool.rend()) return nullptr;
  Block* block = *idle;
  pool.erase(std::next(idle).base());
  block->busy.clear();
  return block;
}

std::atomic<int64_t> allocated;

void release(void* context) {
  auto* block = static_cast<Block*>(context);
  allocated -= block->size;
  Lock lock(state);
  for (auto* q : std::exchange(block->users, {})) block->busy.push_back(mark(*q));
  if (!block->in_graph) pools[{block->home, block->size}].push_back(block);
}

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    Device device(TYPE, current_device);
    if (!size) return {nullptr, device};
    size = (size + 511) / 512 * 512;
    Queue& q = queue(current_device);
    Lock lock(state);
    Block* block = take_idle(pools[{&q, size}]);
    if (!block) block = new Block{aligned_alloc(512, size), size, &q};
    allocated += size;
    block->in_graph = q.graph;
    return {(void*)((uintptr_t)block->data | FAR), block, release, device};
  }

  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not simulated"); }
} memory;

void used_on(const c10::DataPtr& data, Stream s) {
  Lock lock(state);
  if (data.get_deleter() == release) static_cast<Block*>(data.get_context())->users.push_back(&queue(s));
}

// The sizes of pinned stretches of host memory, by address.
auto& pinned = *new std::map<uintptr_t, size_t>;

bool is_pinned(const void* p) {
  Lock lock(state);
  auto next = pinned.upper_bound((uintptr_t)p);
  return next != pinned.begin() && (uintptr_t)p < std::prev(next)->first + std::prev(next)->second;
}

// As torch's caching host allocator. A freed block waits for all queues, which stands in for its events.
auto& host_pools = *new std::map<size_t, std::vector<Block*>>;

void release_pinned(void* context) {
  auto* block = static_cast<Block*>(context);
  Lock lock(state);
  for (int i = 0; i < DEVICES * STREAMS; i++) block->busy.push_back(mark(queues[i]));
  host_pools[block->size].push_back(block);
}

struct Pinned final : at::HostAllocator {
  c10::DataPtr allocate(size_t size) override {
    TORCH_CHECK(!knobs[FAIL_PINNING], "simulated error: out of pinned memory");
    size = std::bit_ceil(std::max<size_t>(size, 4096));
    has_context[current_device] = true;
    Lock lock(state);
    Block* block = take_idle(host_pools[size]);
    if (!block) {
      unsafe_call();
      block = new Block{aligned_alloc(4096, size), size};
      pinned[(uintptr_t)block->data] = size;
      counts[PINS] += size >= 1 << 20;
    }
    return {block->data, block, release_pinned, Device(at::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }

  bool record_event(void*, void*, Stream) override { return true; }

  void empty_cache() override {}

  at::HostStats get_stats() override { return {}; }

  void reset_accumulated_stats() override {}

  void reset_peak_stats() override {}
} pinned_memory;

}  // namespace
