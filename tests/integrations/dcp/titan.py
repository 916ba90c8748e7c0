"""Runs torchtitan's own trainer on CPUs. Its checkpointing is untouched, but for the name `dcp`."""

import json
import logging
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import schedules
from torch.distributed.tensor import DTensor

FOLDER = Path(sys.prefix) / "torchtitan-0.3.0"
STEPS = 6
LAYOUTS = {
    "fsdp": {"data_parallel_shard_degree": 2},
    "tensor": {"data_parallel_shard_degree": 1, "tensor_parallel_degree": 2},
    "pipeline": {"data_parallel_shard_degree": 1, "pipeline_parallel_degree": 2},
}
WORDS = [f"w{number}" for number in range(200)]


def write_assets(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    (folder / "tokenizer").mkdir()
    vocabulary = {word: number for number, word in enumerate(["<s>", "</s>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer" / "tokenizer.json"))
    (folder / "tokenizer" / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "data").mkdir()
    texts = torch.randint(len(WORDS), (100, 13), generator=torch.Generator().manual_seed(0)).tolist()
    lines = [json.dumps({"text": " ".join(WORDS[number] for number in text)}) for text in texts]
    (folder / "data" / "train.json").write_text("\n".join(lines))


def _adapt_to_cpus(folder):
    if str(FOLDER) in sys.path:
        return
    sys.path.insert(0, str(FOLDER))
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(folder / "hub"), HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    torch._dynamo.config.disable = True
    logging.disable(logging.WARNING)
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()

    from torchtitan.tools import utils

    utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
    utils.device_module = mock.MagicMock()
    utils.device_module.get_device_name.return_value = "cpu"
    utils.device_module.get_device_properties.return_value = SimpleNamespace(total_memory=1 << 30)
    utils.device_module.memory_stats.return_value = {}
    # It collects around each save, which would be most of these tests' time.
    utils.GarbageCollection.collect = staticmethod(lambda *_, **__: None)

    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common import attention, decoder

    distributed.set_pg_timeouts = lambda **_: None

    # Flex attention has no backward pass on a CPU. Tensor parallelism goes by the names of the arguments.
    def attend(self, q_BLNH, k_BLNH, v_BLNH, *, scale=None, enable_gqa=False, **_):
        heads_first = (tensor.transpose(1, 2) for tensor in (q_BLNH, k_BLNH, v_BLNH))
        attended = torch.nn.functional.scaled_dot_product_attention
        return attended(*heads_first, is_causal=True, scale=scale, enable_gqa=enable_gqa).transpose(1, 2)

    attention.FlexAttention.forward = attend
    decoder.Decoder.get_attention_masks = lambda *_, **__: None

    # Gloo cannot scale while it sums.
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_and_sum(self, factor):
        set_factor(self, factor)
        self.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_factor_and_sum

    # This torch splits a batch itself, and torchtitan hands over microbatches.
    step = schedules.PipelineScheduleSingle.step

    def step_on_microbatches(self, *, arg_mbs, kwarg_mbs, target_mbs, **options):
        self._split_inputs = lambda *_: (arg_mbs or [()] * len(kwarg_mbs), kwarg_mbs)
        return step(self, target=torch.cat(target_mbs) if target_mbs else None, **options)

    schedules.PipelineScheduleSingle.step = step_on_microbatches


def trainer(folder, run, layout, dcp, seed=0, **checkpoint):
    """torchtitan's trainer for a small Llama, with `dcp` as its checkpointing module."""
    _adapt_to_cpus(folder)
    from torchtitan.components.checkpointer import dcp as checkpointing
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    checkpointing.dcp = dcp
    config = llama3_debugmodel()
    config.model_spec.model.layers = config.model_spec.model.layers[:2]
    config.dump_folder, config.hf_assets_path = str(folder / run), str(folder / "tokenizer")
    config.dataloader.dataset_path, config.activation_checkpoint = str(folder / "data"), None
    config.debug.seed = seed
    _set(config.training, steps=STEPS, seq_len=16, local_batch_size=2)
    _set(config.training, mixed_precision_param="float32", disable_cuda_graphs=True)
    _set(config.parallelism, spmd_backend="partial_dtensor", pipeline_parallel_schedule="1F1B", **LAYOUTS[layout])
    _set(config.checkpoint, enable=True, interval=2, **checkpoint)
    built = config.build()
    _check_layout(built, layout)
    return built


def _set(section, **values):
    for name, value in values.items():
        assert hasattr(section, name), name
        setattr(section, name, value)


def _check_layout(built, layout):
    held = {name: p for part in built.model_parts for name, p in part.named_parameters()}
    if layout == "pipeline":
        assert {name.split(".")[1] for name in held if name.startswith("layers.")} == {str(dist.get_rank())}
        return
    weight = held["lm_head.weight"]
    sizes = dict(zip(weight.device_mesh.mesh_dim_names, weight.device_mesh.shape, strict=True))
    assert sizes[{"fsdp": "fsdp", "tensor": "tp"}[layout]] == 2
    assert weight.to_local().numel() * 2 == weight.numel()


def train(built, killed_in=None):
    """Returns the steps that were taken. All ranks are killed while the save of step `killed_in` is under way."""
    taken, step = [], built.train_step

    def counting(data):
        taken.append(built.step)
        step(data)

    built.train_step = counting
    if killed_in:
        _kill_when_writing(Path(built.checkpointer.folder) / f"step-{killed_in}")
    # The trainer ends with a pause of two seconds.
    with mock.patch("torchtitan.trainer.time", SimpleNamespace(perf_counter=lambda: 0, sleep=lambda _: None)):
        built.train()
    built.close()
    return taken


def _kill_when_writing(checkpoint):
    def audit(event, arguments):
        path = Path(arguments[0]) if event == "open" and isinstance(arguments[0], str | Path) else None
        if path and path.parent == checkpoint and "index" in path.name:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)


def bits(built):
    """The checksums of this rank's weights and moments, each made whole, and its other values."""
    import xxhash

    states = built.checkpointer.states
    found = {**states["model"].state_dict(), **states["optimizer"].state_dict(), **states["lr_scheduler"].state_dict()}
    for name, value in found.items():
        if isinstance(value, torch.Tensor):
            whole = value.full_tensor() if isinstance(value, DTensor) else value
            found[name] = xxhash.xxh3_64_hexdigest(whole.contiguous().numpy().tobytes())
    return found | {"step": built.step}
