"""Small tensor subclasses, and a way to look into any."""

import torch


class Opaque(torch.Tensor):
    """Keeps its data to itself."""

    @staticmethod
    def __new__(cls, codes, *_, **__):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)

    def __init__(self, codes):
        self.codes = codes

    def with_each(self, change):
        return type(self)(change(self.codes))

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return args[0].with_each(func)
        raise NotImplementedError(func)

    def __repr__(self):
        return f"{type(self).__name__}({vars(self)})"


class Scaled(Opaque):
    """Its elements are `(codes + offset) * scale`."""

    def __init__(self, codes, scale, offset=0, rounding="nearest"):
        self.codes, self.scale, self.offset, self.rounding = codes, scale, offset, rounding

    def with_each(self, change):
        return Scaled(change(self.codes), change(self.scale), self.offset, self.rounding)

    def __tensor_flatten__(self):
        return ["codes", "scale"], (self.offset, self.rounding)

    @staticmethod
    def __tensor_unflatten__(inner, context, size, strides):
        return Scaled(inner["codes"], inner["scale"], *context)


def scaled(seed, **context):
    return Scaled((torch.arange(12).view(4, 3) + seed).to(torch.int8), torch.full((4, 1), seed + 0.5), **context)


def inside(value):
    """`value` with the inner tensors of each subclass in its place, and this rank's part of each `DTensor`."""
    if isinstance(value, dict):
        return {key: inside(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(inside, value))
    if hasattr(value, "_local_tensor"):
        return inside(value._local_tensor)
    if hasattr(value, "__tensor_flatten__"):
        return {name: inside(getattr(value, name)) for name in value.__tensor_flatten__()[0]}
    return value
