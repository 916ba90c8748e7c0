// Every other operation, as the CPU's kernel run later on a stream.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>

#include "generators.h"
#include "tensors.h"

namespace {

std::tuple<Tensor, Tensor> native_dropout(const Tensor& input, double p, std::optional<bool> train) {
  double keep = train.value_or(true) ? 1 - p : 1;
  Tensor mask = at::empty_like(input).bernoulli_(keep);
  return {input.mul(mask).mul_(keep ? 1 / keep : 0), mask.to(at::kBool)};
}

void record_stream(Tensor& self, Stream s) { used_on(self.storage().data_ptr(), s); }

// Shapes come from the meta kernel and values later from the CPU kernel. Without a meta kernel, the host waits.
void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto &formal = schema.arguments(), &returns = schema.returns();
  const std::string& name = schema.name();
  if (name == "aten::set_" || name == "aten::is_set_to" ||
      (returns.size() && returns[0].alias_info() && !returns[0].alias_info()->isWrite()))
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  auto args = torch::jit::pop(*stack, formal.size());
  std::optional<Device> device;
  for (auto& arg : args) {
    for (auto& t : tensors(arg))
      if (!device && is_ours(t)) device = t.device();
    if (!device && arg.isDevice()) device = Device(TYPE, index(arg.toDevice()));
  }
  TORCH_CHECK(device, name, " has no device");
  TORCH_CHECK(!std::exchange(has_last_error, false), "simulated error: left by an earlier call");
  Queue& q = queue(device->index());
  counts[KERNELS]++;
  bool is_sized = std::all_of(returns.begin(), returns.end(), [](auto& r) { return r.alias_info(); });
  for (size_t i = 0; i < args.size(); i++) {
    map(args[i], [&](const Tensor& t, bool in_list) {
      bool may_be_host = (!t.dim() && !in_list && !(formal[i].alias_info() && formal[i].alias_info()->isWrite())) ||
                         formal[i].name() == "indices";
      TORCH_CHECK(t.device() == *device || (t.is_cpu() && may_be_host),
                  "Expected all tensors to be on the same device, but ", name, " got ", formal[i].name(), " on ",
                  t.device(), " and others on ", *device);
      is_sized &= !formal[i].is_out() || t.numel();
      return t;
    });
  }
  auto convert = [&](c10::DeviceType where, auto&& f) {
    torch::jit::Stack made;
    for (size_t i = 0; i < args.size(); i++) {
      if (args[i].isDevice())
        made.push_back(Device(where));
      else if (formal[i].name() != "generator")
        made.push_back(map(args[i], [&](const Tensor& t, bool) { return is_ours(t) ? f(t, i) : t.clone(); }));
      else if (where == at::kMeta)
        made.emplace_back();
      else
        made.push_back((args[i].isNone() ? defaults[device->index()] : args[i].toGenerator()).get<Random>()->draw());
    }
    return made;
  };
  torch::jit::Stack shapes, shaped;
  bool must_wait = name == "aten::_local_scalar_dense" || name == "aten::equal";
  if (!is_sized && !must_wait) {
    shapes = shaped = convert(at::kMeta, [](const Tensor& t, size_t) {
      return Tensor(at::detail::empty_strided_meta(t.sizes(), t.strides(), t.scalar_type()));
    });
    try {
      op.callBoxed(&shapes);
    } catch (const std::exception&) {
      must_wait = true;
    }
  }
  if (must_wait) {
    host_wait(mark(q));
    shapes = shaped =
        convert(at::kCPU, [&](const Tensor& t, size_t i) { return formal[i].is_out() ? raw(t).clone() : raw(t); });
    op.callBoxed(&shapes);
  }
  for (size_t i = 0; i < shaped.size(); i++) {
    if (!formal[i].is_out() || !args[i].isTensor()) continue;
    resize_(args[i].toTensor(), shaped[i].toTensor().sizes(), {});
    if (must_wait) raw(args[i].toTensor()).copy_(shaped[i].toTensor());
  }
  std::vector<std::vector<Tensor>> outputs(returns.size());
  for (size_t r = 0; r < returns.size(); r++) {
    if (auto* alias = returns[r].alias_info()) {
      auto same = std::find_if(formal.begin(), formal.end(),
                               [&](auto& a) { return a.alias_info() && *a.alias_info() == *alias; });
      stack->push_back(args.at(same - formal.begin()));
      continue;
    }
    stack->push_back(map(shapes[r], [&](const Tensor& t, bool) {
      Tensor made = t.is_non_overlapping_and_dense()
                        ? empty_strided(t.sizes(), t.strides(), t.scalar_type(), {}, device, {})
                        : empty(t.sizes(), t.scalar_type(), {}, device, {}, {});
      outputs[r].push_back(raw(made));
      if (must_wait) outputs[r].back().copy_(t);
      return made;
    }));
  }
  if (must_wait) return;
  q.push([op, outputs, inputs = convert(at::kCPU, [](const Tensor& t, size_t) { return raw(t); })] {
    nap(knobs[KERNEL_US]);
    auto results = inputs;
    op.callBoxed(&results);
    for (size_t r = 0; r < outputs.size(); r++) {
      auto found = tensors(results[r]);
      for (size_t i = 0; i < std::min(found.size(), outputs[r].size()); i++)
        if (found[i].numel() == outputs[r][i].numel()) outputs[r][i].copy_(found[i].reshape(outputs[r][i].sizes()));
    }
  });
}

}  // namespace
