"""A rank of the job that `benchmarks.rescue` runs under torchrun. Its folder has the plan, and gets the events."""

import json
import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import tensorkeep as tk
from benchmarks.harness import gpt2

TOKENS = 64
SMALL = gpt2.Config(vocabulary=8192, positions=TOKENS, width=256, layers=4, heads=4)


@contextmanager
def with_tensorkeep(root, state, plan):
    """Yields the step that is restored, and the call for the end of each step."""
    with tk.Checkpointer(root, state, every=plan["every"], rescue=plan["contender"].endswith("rescue")) as ckpt:
        yield ckpt.restore().step, ckpt.maybe_save


@contextmanager
def with_dcp(root, state, plan):
    def values():
        return dict(zip(("model", "optim"), get_state_dict(state["model"], state["optim"]), strict=True))

    if first := max((int(file.parent.name) for file in root.glob("*/.metadata")), default=0):
        dcp.load(loaded := values(), checkpoint_id=root / str(first))
        set_state_dict(*state.values(), model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])
    # Its background thread makes collectives, which must not meet training's.
    group, saving = dist.new_group(backend="gloo"), []

    def after_step(step):
        if step % plan["every"] == 0:
            while saving:
                saving.pop().result()
            saving.append(dcp.async_save(values(), checkpoint_id=root / str(step), process_group=group))

    yield first, after_step
    for future in saving:
        future.result()


def main(folder):
    plan, attempt = json.loads((folder / "plan.json").read_text()), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store, rank, size = next(dist.rendezvous("env://"))
    # The agent's store still has the addresses of the attempt before.
    dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=size)
    config = gpt2.Config.of(True) if plan["tiny"] else SMALL
    state = gpt2.build(config)
    state["optim"].state.clear()
    model = state["model"] = DistributedDataParallel(state["model"])
    failure = plan["failures"][attempt] if attempt < len(plan["failures"]) else None

    def reach(phase):
        if failure and (step - first, rank, phase) == (failure["after"], failure["rank"], failure["phase"]):
            if failure["kills"]:
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("a seeded failure")

    def tell(step):
        if rank == 0:
            with (folder / f"attempt-{attempt}").open("a") as file:
                print(json.dumps([time.time(), step]), file=file)

    middle = model.module.h[config.layers // 2]
    middle.register_forward_pre_hook(lambda *_: reach("forward"))
    middle.up.weight.register_hook(lambda _: reach("backward"))
    with (with_dcp if plan["contender"] == "dcp" else with_tensorkeep)(folder / "run", state, plan) as (first, after):
        tell(first)
        for step in range(first + 1, plan["steps"] + 1):
            reach("loader")
            batch = torch.randint(config.vocabulary, (2, TOKENS + 1))
            functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
            state["optim"].step()
            state["optim"].zero_grad()
            after(step)
            tell(step)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
