import json
from functools import partial

import peft
import pytest
import torch.distributed as dist
import transformers

from tensorkeep import cli
from tensorkeep.integrations.transformers import Trainer
from tests.integrations.transformers.parts import At, Stream, gpt2, make, steps, trained, values
from tests.launch import launch, outcome
from tests.session.rescue.parts import Boom, logged
from tests.training import assert_same

RESCUING = partial(Trainer, rescue=True)


def crash(folder, step, rank=0, **options):
    """In the second forward pass after `step`. Returns the log."""
    trainer, passes = make(folder, kind=RESCUING, **options), []

    def fail(module, *_):
        if module.training and trainer.state.global_step >= step and trainer.args.process_index == rank:
            passes.append(module)
            if len(passes) == 2:
                raise Boom

    trainer.model.get_input_embeddings().register_forward_hook(fail)
    with logged() as lines, pytest.raises(Boom):
        trainer.train()
    return lines


def lora():
    transformers.set_seed(7)
    return peft.get_peft_model(
        gpt2(), peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
    )


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (3, {"dataloader_num_workers": 1}),
        (6, {"eval_strategy": "epoch"}),
        (7, {"data": Stream(22), "eval_strategy": "steps", "eval_steps": 7}),
        (3, {"model": lora}),
    ],
    ids=["in an epoch", "at its end", "a stream", "LoRA"],
)
def test_a_crash_resumes_bit_for_bit(tmp_path, step, options):
    options |= {"save_strategy": "no"}
    whole = trained(tmp_path / "whole", **options)
    assert crash(tmp_path / "run", step, **options) == [f"Rescued step {step}."]
    assert steps(tmp_path / "run") == [step]
    assert_same(values(trained(tmp_path / "run", 1, True, **options)), values(whole))


def test_a_rescue_replaces_and_prunes_nothing_and_can_be_exported(tmp_path, monkeypatch):
    options = {"save_steps": 2, "save_total_limit": 1}
    assert crash(tmp_path / "a", 2, **options) == [f"No rescue: {tmp_path}/a/checkpoint-2 is there already."]
    assert (tmp_path / "a/checkpoint-2/model.safetensors").exists() and steps(tmp_path / "a") == [2]
    crash(tmp_path / "b", 3, **options)
    assert steps(tmp_path / "b") == [2, 3]
    assert json.loads((tmp_path / "b/checkpoint-3/trainer_state.json").read_text())["global_step"] == 3
    words = ["tensorkeep", "export", tmp_path / "b/checkpoint-3", tmp_path / "hf", "--to", "hf"]
    monkeypatch.setattr("sys.argv", list(map(str, words)))
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    exported = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "hf")
    wanted = trained(tmp_path / "c", **options, callbacks=[At(3, lambda c: setattr(c, "should_training_stop", True))])
    assert_same(dict(exported.state_dict()), dict(wanted.model.state_dict()))


def one_rank_fails(folder):
    """The other waits in DDP's collective until the test lets it go."""
    whole = trained(folder / "whole", max_steps=5, save_strategy="no")
    trainer = make(folder / "run", kind=RESCUING, max_steps=5, save_strategy="no")

    def fail(*_):
        if trainer.state.global_step == 2:
            if dist.get_rank() == 0:
                dist.barrier()
            raise Boom

    trainer.model.get_input_embeddings().register_forward_hook(fail)
    with logged() as lines, pytest.raises(Boom):
        trainer.train()
    if dist.get_rank():
        dist.barrier()
    assert lines == ["Rescued step 2."]
    assert_same(values(trained(folder / "run", 1, True, max_steps=5, save_strategy="no")), values(whole))


def test_one_of_two_ranks_fails_while_the_other_waits_in_a_collective(tmp_path):
    outcome(launch(2, [one_rank_fails], tmp_path)["one_rank_fails"])
