import os
import signal
from contextlib import contextmanager
from unittest import mock

import accelerate
import peft
import pytest
import torch.distributed as dist
import transformers
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import tensorkeep as tk
from tensorkeep.integrations.transformers import CheckpointMixin
from tests.integrations.transformers.parts import At, Stream, bytes_on_disk, gpt2, steps, trained, values
from tests.launch import launch, outcome
from tests.training import assert_same, flip

# With two ranks an epoch has 6 batches and 3 steps.
OPTIONS = {"max_steps": 5, "dataloader_num_workers": 1}


def big():
    """Its embedding is large enough to be cut between ranks, were it not in the weights file."""
    transformers.set_seed(7)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20_000, n_embd=32, n_layer=1, n_head=2))


def lora():
    return peft.get_peft_model(big(), peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1))


def weights(model):
    return dict(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))


def ddp_resumes_bit_for_bit(folder):
    for name, options in {
        "ddp": OPTIONS,
        "stream": {"max_steps": 5, "data": Stream(20), "eval_strategy": "epoch"},
    }.items():
        whole = trained(folder / name, **options)
        assert isinstance(whole.model_wrapped, DistributedDataParallel)
        for step in (2, 3):
            resumed = trained(folder / f"{name}-{step}", 1, folder / name / f"checkpoint-{step}", **options)
            assert_same(values(resumed), values(whole))


def ddp_writes_one_file_of_weights(folder):
    return weights(trained(folder / "big", model=big, max_steps=3, save_total_limit=2).model)


def ddp_passes_over_damage(folder):
    whole = trained(folder / "damaged", max_steps=3)
    if dist.get_rank():
        flip(next((folder / "damaged/checkpoint-3").glob("*-1.index")))
    dist.barrier()
    with pytest.warns(tk.CheckpointWarning, match="checkpoint-2 and passed over"):
        assert_same(values(trained(folder / "damaged", 1, True, max_steps=3)), values(whole))


def sigterm_on_one_rank_stops_all(folder):
    send = At(2, lambda _: dist.get_rank() and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(tk.Preempted) as caught:
        trained(folder / "signalled", max_steps=200, save_steps=1000, callbacks=[send])
    dist.barrier()
    assert steps(folder / "signalled") == [caught.value.step]
    return caught.value.step


@contextmanager
def fsdp2(kind):
    """Accelerate turns FSDP on only for GPUs."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type=kind, auto_wrap_policy="transformer_based_wrap"
    )
    accelerator, create = accelerate.Accelerator(cpu=True), transformers.Trainer.create_accelerator_and_postprocess

    def force(self):
        create(self)
        vars(self.accelerator.state).update(distributed_type=DistributedType.FSDP, fsdp_plugin=plugin)
        accelerate.PartialState().distributed_type = DistributedType.FSDP
        self.is_fsdp_enabled = True

    with (
        mock.patch.dict(vars(accelerator.state)),
        mock.patch.dict(os.environ),
        mock.patch.object(transformers.Trainer, "create_accelerator_and_postprocess", force),
    ):
        yield


def resume_sharded(folder, kind, model):
    with fsdp2(kind):
        whole = trained(folder, model=model, max_steps=4, eval_strategy="steps", eval_steps=2)
        assert all(isinstance(tensor, DTensor) for tensor in whole.model.state_dict().values())
        assert whole.accelerator.is_fsdp2
        wanted = weights(whole.model)
        if dist.get_rank() == 0:
            flip(next((folder / "checkpoint-4").glob("*-1-0.safetensors")))
            (folder / "checkpoint-3/trainer_state.json").unlink()
        dist.barrier()
        with pytest.warns(tk.CheckpointWarning, match="checkpoint-2 and passed over"):
            resumed = trained(folder, 1, True, model=model, max_steps=4, eval_strategy="steps", eval_steps=2)
        assert_same(weights(resumed.model), wanted)
    return wanted


def fsdp2_full(folder):
    return resume_sharded(folder / "fsdp2_full", "FULL_STATE_DICT", big)


def fsdp2_sharded(folder):
    return resume_sharded(folder / "fsdp2_sharded", "SHARDED_STATE_DICT", big)


def fsdp2_lora(folder):
    return resume_sharded(folder / "fsdp2_lora", "FULL_STATE_DICT", lora)


def fsdp2_loads_the_best_model(folder):
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
    with fsdp2("FULL_STATE_DICT"):
        trainer = trained(folder / "best", model=gpt2, max_steps=4, **best)
        assert not trainer.state.best_model_checkpoint.endswith("-4")
        assert_same(weights(trainer.model), dict(tk.load(trainer.state.best_model_checkpoint)["model"]))


def fsdp2_runs_a_subclass_that_loads(folder):
    class Own(transformers.Trainer):
        def _load_from_checkpoint(self, *args):
            super()._load_from_checkpoint(*args)
            self.has_loaded = True

    options = {"model": gpt2, "max_steps": 2, "kind": type("Mine", (CheckpointMixin, Own), {})}
    with fsdp2("FULL_STATE_DICT"):
        whole = trained(folder / "own", **options)
        resumed = trained(folder / "own-resumed", 1, str(folder / "own/checkpoint-1"), **options)
        assert resumed.has_loaded
        assert_same(weights(resumed.model), weights(whole.model))


CHECKED_ON_THE_RANKS = [
    ddp_resumes_bit_for_bit,
    ddp_passes_over_damage,
    fsdp2_loads_the_best_model,
    fsdp2_runs_a_subclass_that_loads,
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    cases = [ddp_writes_one_file_of_weights, sigterm_on_one_rank_stops_all, *CHECKED_ON_THE_RANKS]
    return folder, launch(2, [*cases, fsdp2_full, fsdp2_sharded, fsdp2_lora], folder, timeout=550)


@pytest.mark.parametrize("case", CHECKED_ON_THE_RANKS)
def test_on_two_ranks(ranks, case):
    outcome(ranks[1][case.__name__])


def test_sigterm_on_one_rank_stops_all_at_one_step(ranks):
    first, second = outcome(ranks[1]["sigterm_on_one_rank_stops_all"])

    assert 2 <= first == second < 200


@pytest.mark.parametrize(
    ("case", "path"), [(ddp_writes_one_file_of_weights, "big/checkpoint-3"), (fsdp2_full, "fsdp2_full/checkpoint-4")]
)
def test_the_ranks_checkpoint_opens_with_from_pretrained_and_has_the_weights_once(ranks, case, path):
    wanted, folder = outcome(ranks[1][case.__name__])[0], ranks[0] / path

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    assert_same(weights(model), wanted)
    assert bytes_on_disk(folder) < 3.05 * sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("case", [fsdp2_full, fsdp2_sharded])
def test_a_checkpoint_of_fsdp2_exports_with_its_config(ranks, case, root):
    out = tk.export(ranks[0] / case.__name__, root, to="hf")

    assert_same(weights(transformers.AutoModelForCausalLM.from_pretrained(out)), outcome(ranks[1][case.__name__])[0])


def test_an_adapter_from_fsdp2_opens_with_peft(ranks):
    wanted, folder = outcome(ranks[1]["fsdp2_lora"])[0], ranks[0] / "fsdp2_lora/checkpoint-4"

    assert_same(weights(peft.PeftModel.from_pretrained(big(), folder)), wanted)
    assert bytes_on_disk(folder) < 100_000


@pytest.mark.parametrize("case", [fsdp2_full, fsdp2_sharded])
def test_one_process_resumes_from_fsdp2(ranks, case, root):
    wanted = outcome(ranks[1][case.__name__])[0]

    with pytest.warns(tk.CheckpointWarning, match="saved on 2 ranks"):
        resumed = trained(root, 1, ranks[0] / case.__name__ / "checkpoint-4", model=big, max_steps=4)

    assert_same(weights(resumed.model), wanted)
