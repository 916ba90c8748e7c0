"""What runs on real ranks: the real tools write, and sharded models read."""

import copy
from contextlib import nullcontext
from itertools import chain, takewhile
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_map_only

import tensorkeep as tk
from tests.foreign import nets
from tests.integrations.deepspeed_engines import start_current
from tests.training import assert_same, frozen

BF16 = {"bf16": {"enabled": True}}
DEEPSPEED = {
    "zero1": {"zero_optimization": {"stage": 1}},
    "zero2-round-robin": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "zero2-aligned": {"zero_optimization": {"stage": 2, "parameter_alignment": True}},
    "zero3-sub-groups": {"zero_optimization": {"stage": 3, "sub_group_size": 10}},
    "zero3-bf16": {"zero_optimization": {"stage": 3}, **BF16},
    "zero1-bf16-fp32-gradients": {
        "zero_optimization": {"stage": 1},
        "data_types": {"grad_accum_dtype": "fp32"},
        **BF16,
    },
    "zero0-bf16": {"zero_optimization": {"stage": 0}, **BF16},
    "zero0-bf16-flat": {"zero_optimization": {"stage": 0}, **BF16},
}


def sharded(model, **options):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), **options)


def whole(state):
    return tree_map_only(DTensor, DTensor.full_tensor, {key: entry.state_dict() for key, entry in state.items()})


def dcp_of_uneven_rows_and_columns(folder):
    torch.manual_seed(0)
    by_columns = {(5, 9): Shard(1)}
    state = nets.train(nets.setup(sharded(nets.Net(), shard_placement_fn=lambda p: by_columns.get(p.shape))))
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    values = {"model": model, "optimizer": optimizer, "scheduler": state["scheduler"].state_dict()}
    dcp.save(values, checkpoint_id=folder / "dcp")
    return whole(state)


def one_file_into_shards_by_rank_0s_path(folder):
    original = nets.train(nets.make())
    if not dist.get_rank():
        torch.save(frozen(original), folder / "plain.pt")
    state = nets.setup(sharded(nets.Net()))
    tk.restore(state, folder / ("plain.pt" if not dist.get_rank() else "elsewhere"))
    assert_same(whole(state), frozen(original))


def dcp_into_other_shards(folder):
    tk.restore(state := nets.setup(sharded(nets.Net())), folder / "dcp")
    return whole(state)


def our_export_into_dcps_own_shards(folder):
    original = nets.train(nets.make())
    if not dist.get_rank():
        tk.export(tk.save(original, folder / "ours", group="self"), folder / "exported", to="dcp")
    dist.barrier()
    state = nets.setup(sharded(nets.Net()))
    del state["scheduler"], original["scheduler"]
    values = dict(zip(state, get_state_dict(*state.values()), strict=True))
    dcp.load(values, checkpoint_id=folder / "exported")
    set_state_dict(*state.values(), model_state_dict=values["model"], optim_state_dict=values["optimizer"])
    assert_same(whole(state), frozen(original))


def damage_is_every_ranks_error(folder):
    if not dist.get_rank():
        (folder / "cut.pt").write_bytes((folder / "plain.pt").read_bytes()[:999])
    try:
        tk.restore(nets.make(), folder / "cut.pt")
    except tk.CorruptError as error:
        return str(error)


def gpt2_from_fsdp2(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=10, n_head=2, vocab_size=11, n_positions=5))
    for block in model.transformer.h:
        sharded(block)
    optimizer = torch.optim.AdamW(sharded(model).parameters())
    model(nets.batch(0), labels=nets.batch(0)).loss.backward()
    optimizer.step()
    tk.save({"model": model, "optimizer": optimizer}, folder / "gpt2")
    if not dist.get_rank():
        model.config.to_json_file(folder / "config.json")
    with torch.no_grad():
        return model.eval()(nets.batch(1)).logits


def deepspeed_saves(folder):
    """By set-up: the weights and moments that the live engine has."""
    start_current(folder)
    import deepspeed

    found = {}
    for name in DEEPSPEED:
        engine = _engine(deepspeed, name, 0)
        for step in range(2):
            engine.backward(engine(nets.batch(step + dist.get_rank())))
            engine.step()
        engine.save_checkpoint(folder / name, client_state={"epoch": 5})
        found[name] = _live_values(deepspeed, engine)
        engine.destroy()
    return found


def deepspeed_goes_on_at_another_stage(folder):
    import deepspeed

    engine = _engine(deepspeed, "zero1", 1)
    tk.restore({"model": engine}, folder / "zero2-aligned")
    engine.save_checkpoint(folder / "again")


def _engine(deepspeed, name, seed):
    torch.manual_seed(seed)
    model, config = nets.Net(), copy.deepcopy(DEEPSPEED[name]) | {"train_micro_batch_size_per_gpu": 3}
    config["zero_optimization"] |= {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    # DeepSpeed's accessors reach only the first group at ZeRO 1 and 2.
    is_one = config["zero_optimization"]["stage"] in (1, 2)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad] if is_one else nets.groups(model))
    # FusedAdam, which gets flat groups without ZeRO, has to be compiled. AdamW stands in for it.
    with patch.object(deepspeed.runtime.engine, "FusedAdam", torch.optim.AdamW) if "flat" in name else nullcontext():
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def _from_flat(wrapper, parameter):
    for members, flat in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):
        for at in [at for at, member in enumerate(members) if member is parameter]:
            whole = {"weight": flat} | {key: wrapper.optimizer.state[flat][key] for key in ("exp_avg", "exp_avg_sq")}
            return {
                key: row.split([m.numel() for m in members])[at].view(parameter.shape) for key, row in whole.items()
            }


def _from_round_robin(wrapper, parameter):
    """DeepSpeed's accessors do not follow this order, so the ranks' parts of its one group are joined here."""
    (members,), (flat,) = wrapper.round_robin_bit16_groups, wrapper.single_partition_of_fp32_groups
    start, values = sum(m.numel() for m in takewhile(lambda m: m is not parameter, members)), {}
    own = {"weight": flat.detach()} | {key: wrapper.optimizer.state[flat][key] for key in ("exp_avg", "exp_avg_sq")}
    for key, part in own.items():
        dist.all_gather(parts := [torch.empty_like(part) for _ in range(dist.get_world_size())], part)
        values[key] = torch.cat(parts)[start : start + parameter.numel()].view(parameter.shape)
    return values


def _live_values(deepspeed, engine):
    values = {}
    for name, parameter in engine.module.named_parameters():
        if not parameter.requires_grad:
            with deepspeed.zero.GatheredParameters([parameter]):
                values[name] = {"weight": parameter.detach().clone()}
        elif hasattr(engine.optimizer, "fp32_groups_flat"):
            values[name] = _from_flat(engine.optimizer, parameter)
        elif getattr(engine.optimizer, "round_robin_gradients", False):
            values[name] = _from_round_robin(engine.optimizer, parameter)
        elif engine.zero_optimization_stage():
            moments = {
                k: deepspeed.utils.safe_get_full_optimizer_state(parameter, k) for k in ("exp_avg", "exp_avg_sq")
            }
            values[name] = {"weight": deepspeed.utils.safe_get_full_fp32_param(parameter), **moments}
        else:
            pairs = zip(chain(*engine.optimizer.fp16_groups), chain(*engine.optimizer.fp32_groups), strict=True)
            master = next(master for low, master in pairs if low is parameter)
            values[name] = {"weight": master, **engine.optimizer.optimizer.state[master]}
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)
