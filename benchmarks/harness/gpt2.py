"""GPT-2 with AdamW, in plain torch: the state that the suites save."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional


@dataclass(frozen=True)
class Config:
    """The defaults are GPT-2 124M."""

    vocabulary: int = 50257
    positions: int = 1024
    width: int = 768
    layers: int = 12
    heads: int = 12

    @classmethod
    def of(cls, tiny):
        return cls(vocabulary=1001, positions=64, width=64, layers=2, heads=2) if tiny else cls()

    def title(self):
        return f"GPT-2 {self.state_bytes() / 12e6:,.0f}M + AdamW ({self.state_bytes() / 1e9:.3g} GB)"

    def state_bytes(self):
        """The size of the float32 weights and of AdamW's two moments."""
        block = 12 * self.width + 13
        return 3 * 4 * self.width * (self.vocabulary + self.positions + self.layers * block + 2)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads = config.heads
        self.ln_1 = nn.LayerNorm(config.width)
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.proj = nn.Linear(config.width, config.width)
        self.ln_2 = nn.LayerNorm(config.width)
        self.up = nn.Linear(config.width, 4 * config.width)
        self.down = nn.Linear(4 * config.width, config.width)

    def forward(self, x):
        q, k, v = self.qkv(self.ln_1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.ln_2(x))))


class GPT2(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.wte = nn.Embedding(config.vocabulary, config.width)
        self.wpe = nn.Embedding(config.positions, config.width)
        self.h = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.ln_f = nn.LayerNorm(config.width)

    def forward(self, tokens):
        x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        for block in self.h:
            x = block(x)
        # The tied head has no name of its own, so that no tool stores it twice.
        return functional.linear(self.ln_f(x), self.wte.weight)


def build(config, device="cpu", *, sharded=False):
    """`{"model": ..., "optim": ...}` after one step, so that the optimizer has its moments."""
    with torch.device("meta"):
        model = GPT2(config)
    if sharded:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in (*model.h, model):
            fully_shard(module, mesh=mesh)
    model.to_empty(device=device)
    for parameter in model.parameters():
        local(parameter).normal_(std=0.02)
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)}
    step(state)
    return state


def step(state):
    """A real optimizer step that changes every tensor, without the cost of a backward pass."""
    for parameter in state["model"].parameters():
        parameter.grad = parameter.detach()
    state["optim"].step()
    state["optim"].zero_grad()


def tensors(state):
    """The live tensors by name. An optimizer without state is given room for it."""
    found = {}
    for name, parameter in state["model"].named_parameters():
        found[f"model.{name}"] = weight = parameter.detach()
        slots = state["optim"].state[parameter]
        if not slots:
            slots["step"] = torch.empty((), device=weight.device)
            slots["exp_avg"], slots["exp_avg_sq"] = torch.empty_like(weight), torch.empty_like(weight)
        found.update({f"optim.{name}.{slot}": tensor for slot, tensor in slots.items()})
    return found


def local(tensor):
    """This rank's part of a tensor."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def fingerprint(state):
    """A wrapping sum of each tensor's bits, weighted by row: the same however the rows are sharded."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    sums = []
    for _, tensor in sorted(tensors(state).items()):
        bits = local(tensor).view(torch.int32)
        if bits.ndim == 0:
            sums.append(int(bits) if rank == 0 else 0)
            continue
        rows = bits.sum(1, dtype=torch.int32) if bits.ndim == 2 else bits
        first = rank * math.ceil(len(tensor) / world)
        odd = 2 * torch.arange(first, first + len(rows)) + 1
        sums.append(int((rows.cpu() * odd).sum()))
    total = torch.tensor(sums)
    if world > 1:
        dist.all_reduce(total)
    return (total % 2**32).tolist()
