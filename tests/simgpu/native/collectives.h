// Collectives among ranks.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "kernels.h"

namespace {

// The device's backend, which is gloo, gets the bytes as CPU tensors. The host waits, where NCCL's would not.
void collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  std::map<c10::TensorImpl*, Tensor> originals;
  for (auto arg = stack->end() - op.schema().arguments().size(); arg != stack->end(); ++arg)
    *arg = map(*arg, [&](const Tensor& t, bool) {
      if (!is_ours(t)) return t;
      Queue& q = queue(t.device().index());
      q.reach(q.issued);
      Tensor alias = raw(t);
      originals[alias.unsafeGetTensorImpl()] = t;
      return alias;
    });
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
                     stack);
  for (auto out = stack->end() - op.schema().returns().size(); !originals.empty() && out != stack->end(); ++out) {
    if (out->isCustomClass())
      out->toCustomClass<c10d::Work>()->wait();
    else
      *out = map(*out, [&](const Tensor& t, bool) {
        auto o = originals.find(t.unsafeGetTensorImpl());
        return o == originals.end() ? t : o->second;
      });
  }
}

}  // namespace
