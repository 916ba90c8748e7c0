"""GPT-2 124M + AdamW in a bf16 DeepSpeed engine on 2 gloo ranks, beside the engine's own save and load.

The contenders take turns on one engine. A figure is that of the worst rank. DeepSpeed does not sync its
files, so `fsync` of them is added to its time until durable. Restores start cold and are checked.
"""

import importlib.util
import logging
import os
import sys
import time
import warnings
from collections import defaultdict

import torch
import torch.distributed as dist

import tensorkeep as tk
from benchmarks.harness import disk, gpt2, options, process, report
from benchmarks.harness.report import Target, ratio, seconds
from benchmarks.harness.trial import BARE, BareTrial, Restore, Save, column, combine, medians
from tensorkeep.integrations.deepspeed import load_checkpoint, save_checkpoint

THEIRS, CALLS, BACKGROUND = "deepspeed", "tensorkeep-calls", "tensorkeep-background"
RANKS = 2


def build(config, stage):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    warnings.simplefilter("ignore", FutureWarning)
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    with torch.device("meta"):
        model = gpt2.GPT2(config)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.uniform_(-0.02, 0.02)
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000_000},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    engine.backward(engine(torch.randint(config.vocabulary, (1, 4))).float().square().mean())
    engine.step()
    return engine


class Trial:
    """One rank."""

    def __init__(self, folder, config, stage):
        self._folder, self._engine = folder, build(config, stage)
        self._checkpointer = tk.Checkpointer(folder / BACKGROUND, {"model": self._engine})

    def _tensors(self):
        """This rank's master weights and moments."""
        state = self._engine.basic_optimizer.state
        return [t.detach() for flat, own in state.items() for t in (flat, own["exp_avg"], own["exp_avg_sq"])]

    def advance(self):
        """Changes what a step changes, without the cost of one."""
        for tensor in self._tensors():
            tensor.mul_(0.999)
        self._engine.global_steps += 1
        process.wait_until_idle()

    def save(self, name):
        folder, future = self._folder / name, None
        dist.barrier()
        start, cpu = time.perf_counter(), time.process_time()
        if name == THEIRS:
            self._engine.save_checkpoint(str(folder))
        elif name == CALLS:
            save_checkpoint(self._engine, folder)
        else:
            future = self._checkpointer.save(self._engine.global_steps)
        blocked = time.perf_counter() - start
        if future:
            future.result()
        elif name == THEIRS:
            disk.fsync(*sorted(folder.rglob("*"))[dist.get_rank() :: RANKS], folder)
        return Save(blocked, time.perf_counter() - start, time.process_time() - cpu)

    def restore(self, name):
        for tensor in self._tensors():
            tensor.zero_()
        dist.barrier()
        start = time.perf_counter()
        if name == THEIRS:
            self._engine.load_checkpoint(str(self._folder / name))
        else:
            load_checkpoint(self._engine, self._folder / name)
        return Restore(time.perf_counter() - start)

    def fingerprint(self):
        return [int(tensor.view(torch.int32).sum(dtype=torch.int32)) for tensor in self._tensors()]

    def close(self):
        self._checkpointer.close()


def measure(args, config, stage):
    saves, restores = defaultdict(list), defaultdict(list)
    with options.scratch(args) as folder:
        for name in (THEIRS, CALLS, BACKGROUND, BARE):
            (folder / name).mkdir()
        with process.Team(Trial, folder, config, stage, ranks=RANKS) as team:
            bare = BareTrial(folder / BARE, config)
            # The first saves take their staging memory from the system.
            for name in (CALLS, BACKGROUND):
                team.call("save", name)
                disk.empty(folder / name)
            for _ in range(args.rounds):
                for name in (THEIRS, CALLS, BACKGROUND):
                    team.call("advance")
                    disk.warm_memory(folder, config.state_bytes())
                    saves[name].append(combine(team.call("save", name), max))
                    disk.evict(folder / name)
                    if name != BACKGROUND:
                        expected = team.call("fingerprint")
                        disk.warm_memory(folder, config.state_bytes())
                        restores[name].append(combine(team.call("restore", name), max))
                        if team.call("fingerprint") != expected:
                            raise AssertionError(f"{name} did not restore what it saved")
                    disk.empty(folder / name)
                bare.advance()
                saves[BARE].append(bare.save())
                restores[BARE].append(bare.restore(False))
                disk.empty(folder / BARE)
    return medians(saves), medians(restores)


def show(saves, restores):
    blocked, durable, restore = column(saves, "blocked"), column(saves, "durable"), column(restores, "seconds")
    del blocked[BARE]
    rows = [("time in save", blocked), ("until durable", durable), ("cold restore", restore)]
    report.measures(list(saves), [(title, values, seconds) for title, values in rows])
    targets = [Target("time in a background save / DeepSpeed's save", ratio(blocked, BACKGROUND, THEIRS), 0.1)]
    for name in (CALLS, BACKGROUND):
        to_theirs = Target(f"{name} until durable / DeepSpeed", ratio(durable, name, THEIRS), 0.5)
        to_disk = Target(f"{name} until durable / bare disk (the limit)", ratio(durable, name, BARE), 1.35)
        targets.append(to_disk if ratio(durable, BARE, THEIRS) * to_disk.limit > to_theirs.limit else to_theirs)
    report.targets([*targets, Target("cold restore / DeepSpeed", ratio(restore, CALLS, THEIRS), 0.5)])


def main(argv):
    parser = options.parser(__doc__, rounds=3)
    parser.add_argument("--stages", type=int, nargs="+", choices=[1, 2, 3], default=[2, 3], help="(default: 2 3)")
    args = parser.parse_args(argv)
    if importlib.util.find_spec("deepspeed") is None:
        report.note("zero: not run, since DeepSpeed is not installed. .ci/install-deepspeed installs it.")
        return
    config = gpt2.Config.of(args.tiny)
    for stage in args.stages:
        report.heading(f"zero: {config.title()}, ZeRO {stage} on {RANKS} ranks, medians of {args.rounds}")
        show(*measure(args, config, stage))


if __name__ == "__main__":
    main(sys.argv[1:])
