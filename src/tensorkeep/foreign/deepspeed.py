"""A DeepSpeed tag's folder, at any stage of ZeRO, as one model and one optimizer."""

import re
from collections import OrderedDict
from typing import Any

from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.foreign import masters, regions, zero
from tensorkeep.foreign.folder import ForeignFolder
from tensorkeep.foreign.tensors import LazyTensor, View
from tensorkeep.foreign.zero import Partition, Shapes
from tensorkeep.format import tree
from tensorkeep.format.tree import Tree
from tensorkeep.runtime import log

_MODEL = "mp_rank_00_model_states.pt"
_PARTITION = re.compile(r"(bf16_|fp16_)?zero_pp_rank_\d+_?mp_rank_00_optim_states\.pt")
_PARALLEL = re.compile(r"mp_rank_(?!00_)\d+_|^layer_\d+|expp_rank_")
# DeepSpeed's own keys in the model's file. The others are the user's `client_state`.
_OWN_KEYS = {
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params", "lr_scheduler", "data_sampler"),
    *("frozen_param_shapes", "frozen_param_fragments", "random_ltd", "sparse_tensor_module_names", "skipped_steps"),
    *("global_steps", "global_samples", "dp_world_size", "mp_world_size", "ds_config", "ds_version"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info", "csr_tensor_module_names"),
}


def read(folder: ForeignFolder) -> tuple[Tree, Any]:
    """The entries, and the step."""
    files, where = folder.listing.files, folder.store.location
    if parallel := [name for name in files if _PARALLEL.search(name)]:
        raise UnsupportedError(
            f"{where} is split by tensor, pipeline or expert parallelism ({log.some(sorted(parallel), 2)}), "
            "and only the model's own code knows how. Merge it with that first."
        )
    is_sharded = _MODEL not in files and any(name.endswith(f"_{_MODEL}") for name in files)
    saved = folder.values(_model_file(0) if is_sharded else _MODEL)
    with regions.parsing(where):
        model, optimizer = saved["module"], saved.get("optimizer")
        if saved.get("param_shapes") is not None:
            weights, optimizer = _zero(folder, saved, is_sharded)
            model = _with_masters(model, weights, saved.get("shared_params") or {})
        elif optimizer is not None and not tree.is_optimizer(optimizer):
            model, optimizer = _mixed_precision(folder, saved)
        if is_sharded:
            model = _without_unsaved(model, saved)
        entries = {"model": model, "optimizer": optimizer, "scheduler": saved.get("lr_scheduler")}
        entries = {key: entry for key, entry in entries.items() if entry is not None}
        rest = {key: value for key, value in saved.items() if key not in _OWN_KEYS and key not in entries}
        return entries | rest, saved.get("global_steps")


def _model_file(rank: int) -> str:
    return f"zero_pp_rank_{rank}_{_MODEL}"


def _partitions(folder: ForeignFolder, saved: Tree) -> list[Tree]:
    found = next(filter(None, map(_PARTITION.fullmatch, sorted(folder.listing.files))), None)
    if found is None:
        raise CorruptError(
            f"{folder.store.location} lacks its zero_pp_rank_*_optim_states.pt files, which hold the master weights. "
            "A *_model_states.pt file can be opened on its own"
        )

    def partition(rank: int) -> Tree:
        values: Tree = folder.values(re.sub(r"rank_\d+", f"rank_{rank}", found[0], count=1))["optimizer_state_dict"]
        return values

    first = partition(0)
    count: Any = first.get("partition_count", saved.get("dp_world_size"))
    return [first, *map(partition, range(1, max(count) if isinstance(count, list) else count))]


def _zero(folder: ForeignFolder, saved: Tree, is_sharded: bool) -> tuple[dict[str, LazyTensor], Tree]:
    listed = saved["param_shapes"]
    groups = [_shapes(shapes) for shapes in (listed if isinstance(listed, list) else [listed])]
    ranks = _partitions(folder, saved)
    inner = "optimizer_state_dict" if is_sharded else "base_optimizer_state"
    partitions = []
    for rank in ranks:
        own = rank["fp32_flat_groups" if is_sharded else "single_partition_of_fp32_groups"]
        if isinstance(rank[inner], list):
            # An elastic checkpoint has each group's state without its padding, and no settings.
            partitions.append(Partition(own, rank[inner]))
        else:
            partitions.append(Partition(own, [rank[inner]["state"].get(at, {}) for at in range(len(own))]))
    if is_sharded:
        flat = zero.sub_groups(groups, partitions[0], len(ranks))
        weights, state = zero.consolidate(partitions, lambda flats, at: zero.join_zero3(flats, flat[at]))
        weights |= _frozen(folder, saved, len(ranks))
    else:
        gaps = ranks[0].get("param_alignment_paddings") or [None] * len(groups)
        weights, state = zero.consolidate(partitions, lambda flats, at: zero.join_zero12(flats, groups[at], gaps[at]))
    settings = _settings(ranks[0][inner], groups)
    options = saved.get("ds_config")
    if (
        not is_sharded
        and isinstance(options, dict)
        and options.get("zero_optimization", {}).get("round_robin_gradients")
    ):
        settings = [group | {"params": zero.before_round_robin(group["params"], len(ranks))} for group in settings]
    return weights, {"state": state, "param_groups": settings}


def _shapes(shapes: Tree) -> Shapes:
    if not all(type(length) is int and length >= 0 for shape in shapes.values() for length in shape):
        raise ValueError("a parameter's shape is not valid")
    return {name: tuple(shape) for name, shape in shapes.items()}


def _settings(optimizer: Any, groups: list[Shapes]) -> list[Tree]:
    """Each of the optimizer's groups with the names of its parameters, where it has one number per flat group."""
    if isinstance(optimizer, list):
        return [{"params": list(shapes)} for shapes in groups]
    pending, named = iter(groups), []
    is_one_each = len(groups) == len(optimizer["param_groups"])
    for settings in optimizer["param_groups"]:
        members = [next(pending) for _ in range(1 if is_one_each else len(settings["params"]))]
        named.append(settings | {"params": [name for shapes in members for name in shapes]})
    return named


def _frozen(folder: ForeignFolder, saved: Tree, ranks: int) -> dict[str, LazyTensor]:
    shapes = _shapes(saved.get("frozen_param_shapes") or {})
    others = (folder.values(_model_file(rank)) for rank in range(1, ranks if shapes else 0))
    fragments = [values.get("frozen_param_fragments") or {} for values in (saved, *others)]
    found: dict[str, LazyTensor] = {}
    for name, shape in shapes.items():
        found |= zero.join_zero3([rank[name] for rank in fragments], {name: shape})
    return found


def _with_masters(model: Tree, weights: dict[str, LazyTensor], shared: dict[str, str]) -> Tree:
    result = OrderedDict(model)
    vars(result).update(getattr(model, "__dict__", {}))
    # Where the module was saved whole, its ties show in it too.
    replaced = {view: weights[name] for name, view in model.items() if name in weights and _has_data(view)}
    result.update({name: replaced[view] for name, view in model.items() if _has_data(view) and view in replaced})
    result.update(weights)
    result.update({name: result[kept] for name, kept in shared.items() if kept in result})
    return result


def _has_data(value: Any) -> bool:
    return isinstance(value, View) and value.count > 0


def _without_unsaved(model: Tree, saved: Tree) -> Tree:
    """At ZeRO 3 the module has an empty tensor for each parameter. One that is still so was not saved."""
    buffers = set(saved.get("buffer_names") or ())
    for name in [name for name, view in model.items() if isinstance(view, View) and view.shape == (0,)]:
        if name not in buffers:
            del model[name]
    return model


def _mixed_precision(folder: ForeignFolder, saved: Tree) -> tuple[Tree, Tree | None]:
    try:
        weights, optimizer = masters.by_name(saved, folder.cursor)
    except masters.Unmatched:
        log.warn(
            f"The master weights in {folder.store.location} have no names, and do not round to the model's weights. "
            "They and the optimizer are left out, and the model has its 16-bit weights."
        )
        return saved["module"], None
    return _with_masters(saved["module"], weights, {}), optimizer
