"""Training time lost per save on a GPU, beside DCP with pinned staging in its thread and its process mode.

The loss is what a save and the steps until it is durable take beyond as many plain steps. The clock stops when the GPU
is idle, so a stalled stream counts. DCP stages in the background too, and the next optimizer step waits for that.
Each contender then restores its last save, which must have the bits that the state had at the call.
"""

import os
import statistics
import sys
import time
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.nn import functional

from benchmarks.harness import disk, gpt2, options, process, report
from benchmarks.harness.contenders import CONTENDERS
from benchmarks.harness.report import Target, ratio, seconds
from benchmarks.harness.trial import column, combine

OURS, ALL, THREAD, PROCESS = "tensorkeep", "tensorkeep-all", "dcp-thread", "dcp-process"
BATCH = 8
LEAST_STEPS = 3


class PinnedDcp:
    def __init__(self, state, folder, *, mode):
        self._state, self._folder, self._mode = state, folder, mode
        # Its process meets the others at this address, even if there are none.
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self._stager = DefaultStager(StagingOptions(use_shared_memory=mode is AsyncCheckpointerType.PROCESS))
        state["optim"].register_step_pre_hook(lambda *_: self._stager.synchronize_staging())

    def save(self, step):
        self._last = self._folder / f"step_{step}"
        # Its staging stream does not wait for the step that is queued.
        torch.accelerator.current_stream().synchronize()
        return dcp.async_save(
            gpt2.tensors(self._state),
            storage_writer=dcp.FileSystemWriter(self._last, thread_count=4),
            async_stager=self._stager,
            async_checkpointer_type=self._mode,
        ).upload_completion

    def restore(self):
        dcp.load(gpt2.tensors(self._state), checkpoint_id=self._last)

    def close(self):
        self._stager.close()
        dist.destroy_process_group()


TOOLS = {
    OURS: CONTENDERS[OURS],
    ALL: CONTENDERS[ALL],
    THREAD: partial(PinnedDcp, mode=AsyncCheckpointerType.THREAD),
    PROCESS: partial(PinnedDcp, mode=AsyncCheckpointerType.PROCESS),
}


@dataclass(frozen=True)
class Round:
    plain_step: float
    lost: float
    in_save: float
    durable: float


class Trial:
    def __init__(self, name, folder, config):
        device = torch.accelerator.current_accelerator().type
        self._state, self._folder, self._size = gpt2.build(config, device), folder, config.state_bytes()
        self._tokens = torch.randint(config.vocabulary, (BATCH, config.positions + 1)).to(device)
        folder.mkdir()
        self._tool, self._step = TOOLS[name](self._state, folder), 0
        self.close = self._tool.close
        self._train()
        self._tool.save(self._step).result()

    def round(self):
        disk.evict(self._folder)
        disk.warm_memory(self._folder, self._size)
        start = self._idle()
        # As in a real loop, the GPU has a step queued when the save is called.
        self._train()
        called = time.perf_counter()
        future = self._tool.save(self._step)
        in_save, ended, steps = time.perf_counter() - called, [], 1
        future.add_done_callback(lambda _: ended.append(time.perf_counter()))
        while not ended or steps < LEAST_STEPS:
            self._train()
            steps += 1
        taken = self._idle() - start
        future.result()
        start = self._idle()
        for _ in range(steps):
            self._train()
        plain = self._idle() - start
        return Round(plain / steps, taken - plain, in_save, ended[0] - called)

    def restore(self):
        """Seconds for a cold restore."""
        self._train()
        saved = gpt2.fingerprint(self._state)
        future = self._tool.save(self._step)
        self._train()
        future.result()
        disk.evict(self._folder)
        start = self._idle()
        self._tool.restore()
        taken = self._idle() - start
        if gpt2.fingerprint(self._state) != saved:
            raise AssertionError("The restored state is not the one that was saved.")
        return taken

    def _idle(self):
        torch.accelerator.synchronize()
        return time.perf_counter()

    def _train(self):
        logits = self._state["model"](self._tokens[:, :-1])
        functional.cross_entropy(logits.flatten(0, 1), self._tokens[:, 1:].flatten()).backward()
        self._state["optim"].step()
        self._state["optim"].zero_grad()
        self._step += 1


def main(argv):
    args = options.parser(__doc__, contenders=TOOLS).parse_args(argv)
    config = gpt2.Config.of(args.tiny)
    report.heading(f"gpu: {config.title()}, {BATCH * config.positions} tokens a step, medians of {args.rounds}")
    if not torch.cuda.is_available():
        report.note("Not run: there is no CUDA or ROCm GPU, and DCP pins memory for no other.")
        return
    report.note(torch.cuda.get_device_name(0))
    median, restores = {}, {}
    for name in args.only:
        with options.scratch(args) as folder, process.Team(Trial, name, folder / name, config) as team:
            median[name] = combine([team.call("round")[0] for _ in range(args.rounds)], statistics.median)
            restores[name] = team.call("restore")[0]
    if "SIMGPU" in os.environ:
        report.note(f"Ran and restored: {', '.join(median)}. The simulator's timings mean nothing, and are left out.")
        return
    lost = column(median, "lost")
    report.measures(
        args.only,
        [
            ("training time lost per save", lost, seconds),
            ("time in save", column(median, "in_save"), seconds),
            ("until durable", column(median, "durable"), seconds),
            ("a cold restore, once", restores, seconds),
            ("a plain training step", column(median, "plain_step"), seconds),
        ],
    )
    report.targets(
        [Target(f"time lost, {name} / best DCP", ratio(lost, name, THREAD, PROCESS), 0.25) for name in (OURS, ALL)]
    )


if __name__ == "__main__":
    main(sys.argv[1:])
