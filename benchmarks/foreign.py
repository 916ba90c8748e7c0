"""Import and export of a 3.2 GB checkpoint, beside DeepSpeed's zero_to_fp32 and DCP's dcp_to_torch_save.

Both inputs are written by the real tools, from two ranks, after a step of AdamW. Each conversion runs in a new
process and reads from a cold page cache. Ours end with an fsync; the other tools' do not.
"""

import contextlib
import importlib.util
import io
import os
import statistics
import time
from pathlib import Path

import torch
from torch import nn

from benchmarks.harness import disk, options, process, report

RANKS = 2
HEADROOM = 256 * 2**20


def make_model(tiny):
    torch.manual_seed(0)
    words, width, layers = (64, 8, 2) if tiny else (25_000, 2048, 52)
    return nn.Sequential(nn.Embedding(words, width), *(nn.Linear(width, width) for _ in range(layers)))


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel("ERROR")
    return deepspeed


class Writer:
    def dcp(self, tiny, path):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model, mesh = make_model(tiny), init_device_mesh("cpu", (RANKS,))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.arange(4)).sum().backward()
        optimizer.step()
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)

    def zero(self, tiny, path):
        deepspeed = import_deepspeed()
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        os.environ["LOCAL_RANK"] = os.environ["RANK"] = str(torch.distributed.get_rank())
        model = make_model(tiny)
        sizes = {"reduce_bucket_size": 10**7, "sub_group_size": 5 * 10**7}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, **sizes}}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
        engine.backward(engine(torch.arange(4)).sum())
        engine.step()
        engine.save_checkpoint(path)

    def close(self):
        pass


def zero_to_fp32():
    import_deepspeed()
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    return convert_zero_checkpoint_to_fp32_state_dict


def dcp_to_torch_save():
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    return dcp_to_torch_save


def command(*words):
    def prepare():
        import tensorkeep.api.functions  # noqa: F401
        from tensorkeep.cli import app

        return lambda source, target: app([words[0], source, target, *words[1:]], standalone_mode=False)

    return prepare


# By name: the input, the call that does the imports and returns the conversion, and the tool to compare with.
CONVERSIONS = {
    "zero_to_fp32": ("zero", zero_to_fp32, None),
    "zero-weights-to-torch": ("zero", command("export", "--to", "torch", "--only", "model"), "zero_to_fp32"),
    "zero-import": ("zero", command("import"), None),
    "dcp_to_torch_save": ("dcp", dcp_to_torch_save, None),
    "dcp-to-torch": ("dcp", command("export", "--to", "torch"), "dcp_to_torch_save"),
    "dcp-import": ("dcp", command("import"), "dcp_to_torch_save"),
    "ours-to-safetensors": ("ours", command("export", "--to", "safetensors"), None),
    "ours-to-hf-bf16": ("ours", command("export", "--to", "hf", "--dtype", "bfloat16"), None),
    "ours-to-dcp": ("ours", command("export", "--to", "dcp"), None),
}


class Converter:
    def __init__(self, name):
        self._convert = CONVERSIONS[name][1]()

    def run(self, source, target):
        """The seconds that it takes, and the most memory that it adds to the process."""
        baseline, started = process.memory_baseline(), time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            self._convert(str(source), str(target))
        return time.perf_counter() - started, process.peak_memory() - baseline

    def close(self):
        pass


def convert(name, source, target):
    with process.Team(Converter, name) as team:
        team.ready()
        os.sync()
        disk.evict(source)
        disk.warm_memory(target.parent, size(source))
        return team.call("run", source, target)[0]


def provide(kind, inputs, tiny):
    if kind == "ours" and not (inputs / kind).exists():
        convert("dcp-import", provide("dcp", inputs, tiny), inputs / kind)
    elif not (inputs / kind).exists():
        with process.Team(Writer, ranks=RANKS) as team:
            team.call(kind, tiny, inputs / kind)
    return inputs / kind


def size(folder):
    return sum(path.stat().st_size for path in disk.files(folder))


def main():
    parser = options.parser(__doc__, rounds=3, contenders=CONVERSIONS)
    parser.add_argument("--inputs", type=Path, help="a folder to keep the input checkpoints in, for further runs")
    args = parser.parse_args()
    has_deepspeed = importlib.util.find_spec("deepspeed") is not None
    names = [name for name in args.only if has_deepspeed or CONVERSIONS[name][0] != "zero"]
    trials, sizes = {name: [] for name in names}, {}
    with options.scratch(args) as folder:
        (output := folder / "output").mkdir()
        for name in names * args.rounds:
            source = provide(CONVERSIONS[name][0], (args.inputs or folder).resolve(), args.tiny)
            trials[name].append(convert(name, source, output / "result"))
            sizes[name] = size(source), size(output)
            disk.empty(output)

    seconds = {name: statistics.median(time for time, _ in found) for name, found in trials.items()}
    memory = {name: max(peak for _, peak in found) for name, found in trials.items()}
    with torch.device("meta"):
        largest = max(parameter.nbytes for parameter in make_model(args.tiny).parameters())
    report.heading(f"Conversions, the largest tensor having {report.mebibytes(largest)}")
    rows = [
        [name, *map(report.mebibytes, sizes[name]), report.seconds(seconds[name]), report.mebibytes(memory[name])]
        for name in names
    ]
    report.table(["", "input", "output", "time", "added memory"], rows)
    ours = [memory[name] for name in names if "-" in name]
    targets = [report.Target("most memory of ours", max(ours, default=None), 2 * largest + HEADROOM, report.mebibytes)]
    for name, (_, _, rival) in CONVERSIONS.items():
        if rival:
            targets.append(report.Target(f"{name} over {rival}: time", report.ratio(seconds, name, rival), 1))
            targets.append(report.Target(f"{name} over {rival}: memory", report.ratio(memory, name, rival), 0.25))
    report.targets(targets)


if __name__ == "__main__":
    main()
