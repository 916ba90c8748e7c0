"""Code written for DCP, on DCP and on `tensorkeep.integrations.dcp`: GPT-2 124M + AdamW under FSDP2 on 2 gloo ranks.

Both get the same calls, those of DCP's tutorial: an `AppState` around `get_state_dict`, and `async_save` with a stager
that is used again. A figure is that of the worst rank. Restores start cold and are checked.
"""

import sys
from functools import partial

import torch.distributed as dist
import torch.distributed.checkpoint as torchs
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from benchmarks.harness import gpt2, options, report
from benchmarks.harness.report import Target, mebibytes, ratio, seconds
from benchmarks.harness.trial import BARE, Heat, column, combine, medians
from tensorkeep.integrations import dcp as ours

OURS, DCP = "tensorkeep", "dcp-async"
RANKS = 2


class AppState:
    def __init__(self, model, optim):
        self._model, self._optim = model, optim

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(self._model, self._optim), strict=True))

    def load_state_dict(self, state):
        set_state_dict(self._model, self._optim, model_state_dict=state["model"], optim_state_dict=state["optim"])


class Tutorial:
    def __init__(self, name, state, folder):
        self._dcp, self._state, self._folder = ours if name == OURS else torchs, {"app": AppState(**state)}, folder
        self._group = dist.new_group()
        self._stager = DefaultStager(StagingOptions(False, False, False, False))

    def save(self, step):
        self._path = self._folder / f"step-{step}"
        writer = self._dcp.FileSystemWriter(self._path, thread_count=2)
        return self._dcp.async_save(
            self._state, storage_writer=writer, process_group=self._group, async_stager=self._stager
        )

    def restore(self):
        self._dcp.load(self._state, checkpoint_id=self._path)

    def close(self):
        self._stager.close()


def main(argv):
    args = options.parser(__doc__, contenders=[OURS, DCP, BARE]).parse_args(argv)
    config, contenders = gpt2.Config.of(args.tiny), {name: partial(Tutorial, name) for name in (OURS, DCP)}
    report.heading(f"dcp: {config.title()}, FSDP2 on {RANKS} ranks, medians of {args.rounds}")
    with options.scratch(args) as folder, Heat(args.only, folder, config, ranks=RANKS, contenders=contenders) as heat:
        saves = heat.saves(1 + args.rounds)
        restores = heat.restores(args.rounds, heat.fingerprints())
    later = medians({name: samples[1:] for name, samples in saves.items()})
    tools = [name for name in args.only if name != BARE]
    blocked, restore = {name: later[name].blocked for name in tools}, column(medians(restores), "seconds")
    memory = {name: combine(restores[name], max).memory for name in tools}
    report.measures(
        args.only,
        [
            ("time in async_save", blocked, seconds),
            ("  in the first", {name: saves[name][0].blocked for name in tools}, seconds),
            ("until durable", column(later, "durable"), seconds),
            ("cold load", restore, seconds),
            ("extra memory of a rank, save", {name: combine(saves[name], max).memory for name in tools}, mebibytes),
            ("extra memory of a rank, load", memory, mebibytes),
        ],
    )
    report.targets(
        [
            Target("time in async_save / DCP", ratio(blocked, OURS, DCP), 0.5),
            Target("cold load / DCP", ratio(restore, OURS, DCP), 0.6),
            Target("extra memory of a rank, load", memory.get(OURS), 2**28, mebibytes),
        ]
    )


if __name__ == "__main__":
    main(sys.argv[1:])
