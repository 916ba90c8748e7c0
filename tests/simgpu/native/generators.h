// The random generator of each device.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "streams.h"

namespace {

// A seed and an offset that moves at launch, as Philox.
struct Random final : c10::GeneratorImpl {
  uint64_t words[2] = {c10::default_rng_seed_val, 0};

  explicit Random(DeviceIndex d) : GeneratorImpl(Device(TYPE, d), c10::DispatchKeySet(c10::DispatchKey::KEY)) {}

  void set_current_seed(uint64_t s) override { words[0] = s, words[1] = 0; }

  void set_offset(uint64_t o) override { words[1] = o; }

  uint64_t get_offset() const override { return words[1]; }

  uint64_t current_seed() const override { return words[0]; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return words[0];
  }

  void set_state(const c10::TensorImpl& s) override {
    TORCH_CHECK(s.numel() == 16, "RNG state is wrong size");
    memcpy(words, s.data(), 16);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto s = at::detail::empty_cpu({16}, at::kByte);
    memcpy(s.data_ptr(), words, 16);
    return s.getIntrusivePtr();
  }

  GeneratorImpl* clone_impl() const override {
    auto* r = new Random(device_.index());
    memcpy(r->words, words, 16);
    return r;
  }

  at::Generator draw() {
    return at::detail::createCPUGenerator((words[0] * 0x9E3779B97F4A7C15 + (words[1] += 4)) * 0xBF58476D1CE4E5B9 >> 32);
  }
};

auto* defaults = new at::Generator[DEVICES];

}  // namespace
