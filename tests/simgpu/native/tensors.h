// Making, resizing and copying tensors.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "memory.h"

namespace {

bool is_ours(const Tensor& t) { return t.defined() && t.device().type() == TYPE; }

// The same bytes as a CPU tensor. Like a kernel's pointer, it does not keep them alive.
Tensor raw(const Tensor& t) {
  void* data = t.numel() ? (void*)((uintptr_t)t.const_data_ptr() & ~FAR) : nullptr;
  auto options = at::TensorOptions().dtype(t.dtype()).device(at::kCPU);
  Tensor alias = data ? at::from_blob(data, t.sizes(), t.strides(), options) : at::empty(t.sizes(), options);
  alias._set_conj(t.is_conj()), alias._set_neg(t.is_neg());
  return alias;
}

template <class F>
IValue map(const IValue& v, F&& f) {
  if (v.isTensor()) return v.toTensor().defined() ? IValue(f(v.toTensor(), false)) : v;
  if (!v.isList()) return v;
  c10::impl::GenericList list(v.toList().elementType());
  for (const IValue& item : v.toListRef())
    list.push_back(item.isTensor() && item.toTensor().defined() ? IValue(f(item.toTensor(), v.isTensorList()))
                                                                : map(item, f));
  return list;
}

std::vector<Tensor> tensors(const IValue& v) {
  std::vector<Tensor> found;
  map(v, [&](const Tensor& t, bool) {
    found.push_back(t);
    return t;
  });
  return found;
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(device.value_or(Device(TYPE)));
  return at::detail::empty_strided_generic(size, stride, &memory, c10::DispatchKeySet(c10::DispatchKey::KEY),
                                           c10::dtype_or_default(dtype));
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(Device(TYPE)));
  return at::detail::empty_generic(size, &memory, c10::DispatchKeySet(c10::DispatchKey::KEY),
                                   c10::dtype_or_default(dtype), format);
}

void resize_storage(c10::StorageImpl* storage, size_t size) {
  c10::DeviceGuard guard(storage->device());
  auto data = memory.allocate(size);
  auto to = (uintptr_t)data.get() & ~FAR, from = (uintptr_t)storage->data() & ~FAR;
  if (size_t n = std::min(size, storage->nbytes()))
    queue(current_device).push([=] { memcpy((void*)to, (void*)from, n); });
  storage->set_data_ptr_noswap(std::move(data)), storage->set_nbytes(size);
}

const Tensor& resize_(const Tensor& self, c10::IntArrayRef size, std::optional<c10::MemoryFormat> format) {
  auto* impl = self.unsafeGetTensorImpl();
  if (self.sizes() != size) impl->set_sizes_contiguous(size);
  if (format) impl->empty_tensor_restride(*format);
  size_t needed = at::detail::computeStorageNbytes(size, self.strides(), self.itemsize(), self.storage_offset());
  if (needed > self.storage().nbytes()) resize_storage(self.storage().unsafeGetStorageImpl(), needed);
  return self;
}

// After cudaMemcpyAsync: only pinned memory is touched after the call has returned.
Tensor& copy_(Tensor& self, const Tensor& given, bool non_blocking) {
  if (!self.numel() || self.is_meta()) return self;
  TORCH_CHECK_NOT_IMPLEMENTED(!given.is_meta(), "Cannot copy out of meta tensor; no data!");
  Tensor source = given;
  auto task = [](Tensor to, Tensor from, int knob) -> Task {
    return [=] {
      nap(knobs[knob]);
      // A device that has failed runs nothing more, so the host may free what was being copied.
      std::shared_lock running(is_running);
      check_device();
      to.copy_(from);
    };
  };
  if (is_ours(self) && is_ours(source)) {
    Queue &q = queue(source.device().index()), &other = queue(self.device().index());
    after(q, mark(other)), q.push(task(raw(self), raw(source), KERNEL_US)), after(other, mark(q));
    counts[KERNELS]++;
    return self;
  }
  bool is_out = is_ours(source);
  bool is_async = non_blocking && is_pinned((is_out ? self : source).const_data_ptr());
  if (is_out && source.strides() != self.strides()) source = source.contiguous();
  if (!is_out && non_blocking && !is_async) source = source.clone();
  Queue& q = queue((is_out ? source : self).device().index());
  counts[is_out ? D2H_BYTES : H2D_BYTES] += self.nbytes();
  counts[(is_out ? D2H_ASYNC : H2D_ASYNC) + !is_async]++;
  bool is_staged = !is_out && non_blocking && !is_async;
  q.push(task(raw(self), is_staged ? source : raw(source), COPY_US));
  if (!is_async && !is_staged) host_wait(mark(q));
  return self;
}

}  // namespace
