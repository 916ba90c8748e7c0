"""The many ways to write a loop: each passes as it stands, and fails with an omission."""

import os

import pytest

from tests.check.scripts import causes, check, write

pytestmark = pytest.mark.usefixtures("forked")

RESTORE, SAVE = "step = ckpt.restore().step", "ckpt.maybe_save(step)"
UPDATE = "scaler.step(optim); scaler.update(); optim.zero_grad(); sched.step()"
BACKWARD = "scaler.scale((model(batch) - target).square().mean()).backward()"
CRITIC = 'critic = Net(); second = torch.optim.SGD(critic.parameters(), 0.01, 0.9); state |= {"c": critic, "s": second}'
OPEN = "    with tk.Checkpointer("

# The changes, the stop, and the steps after it.
SHAPES = {
    "gradient accumulation": ([(UPDATE, f"if curriculum.level % 3: continue\n                {UPDATE}")], 7, 20),
    "two optimizers": (
        [
            (OPEN, f"    {CRITIC}\n{OPEN}"),
            (UPDATE, f"{UPDATE}; critic(batch).mean().backward(); second.step(); second.zero_grad()"),
        ],
        7,
        20,
    ),
    "a closure": (
        [
            ("AdamW(model.parameters(), lr=0.01)", "LBFGS(model.parameters(), lr=0.01, max_iter=2)"),
            (BACKWARD, "def loss(): optim.zero_grad(); (x := (model(batch) - target).norm()).backward(); return x"),
            (UPDATE, "optim.step(loss); sched.step()"),
        ],
        7,
        20,
    ),
    "a compiled model and step": (
        [
            (
                OPEN,
                f"    fast, update = (torch.compile(f, backend='eager') for f in (model.layers, optim.step))\n{OPEN}",
            ),
            ("model(batch)", "fast(batch)"),
            ("scaler.step(optim); scaler.update()", "update()"),
        ],
        7,
        20,
    ),
    "a save for each epoch": ([(f"    {SAVE}", "ckpt.save(loader.epoch)")], 12, 20),
    "saves without numbers": ([(SAVE, "if curriculum.level % 5 == 0: ckpt.save()")], 10, 20),
    "an evaluation before the save": (
        [(SAVE, f"model.eval(); model(torch.randn(2, 8)); model.train(); {SAVE}")],
        7,
        20,
    ),
    "the best weights in a folder of their own": (
        [(SAVE, f'tk.save({{"model": model}}, "best"); {SAVE}')],
        7,
        20,
    ),
    "a second Checkpointer for the best, made first": (
        [
            (OPEN, f'    best = tk.Checkpointer("best", state, start_over=True)\n{OPEN}'),
            (SAVE, f"best.save(step); {SAVE}"),
        ],
        7,
        20,
    ),
    "saves by hand of the last and, at other steps, of the best": (
        [
            (f'{OPEN}"run", state, every="10min", keep=2) as ckpt:', "    if True:"),
            (RESTORE, 'step = tk.restore(state, "last").step if os.path.exists("last") else 0'),
            ("nn.Dropout(0.1), ", ""),
            ("shuffle=True", "shuffle=False"),
            (SAVE, 'if step % 5 in (0, 2): tk.save(state, "best" if step % 5 else "last", step=step)'),
        ],
        10,
        20,
    ),
    "a rescue": ([("keep=2)", "keep=2, rescue=True)")], 7, 20),
    "workers": ([("shuffle=True", "shuffle=True, num_workers=2, persistent_workers=True")], 7, 20),
    "steps that the scaler skips": ([("- target)", "- target / (step not in (2, 7)))")], 7, 20),
    "other kinds of entries": (
        [
            ('"seen": 0,', '"seen": 0, "config": tk.Config({"a": 1}), "mine": tk.PerRank([1]), "set": {1, 2},'),
            ('"ema": ema,', '"ema": ema, "array": numpy.ones(3), "sparse": torch.eye(2).to_sparse(), 3: None,'),
            ("import torch\n", "import numpy, torch\n"),
        ],
        7,
        20,
    ),
}

ON_RANKS = """\
import os, socket, torch, torch.distributed as dist, tensorkeep as tk

def train(rank, port):
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=2)
    torch.manual_seed(rank)
    total = torch.zeros(1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optim, noise = torch.optim.AdamW(model.parameters()), torch.Generator().manual_seed(rank)
    state = {"model": model, "optim": optim, "total": tk.PerRank(total), "noise": tk.PerRank(noise)}
    with tk.Checkpointer("run", state, every=100) as ckpt:
        for step in range(ckpt.restore().step + 1, 1000):
            model(torch.randn(2, 4)).sum().backward()
            optim.step(); optim.zero_grad()
            total += rank * torch.rand(1, generator=noise)
            ckpt.maybe_save(step)

listening = socket.create_server(("127.0.0.1", 0))
port = listening.getsockname()[1]
store = dist.TCPStore("127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listening.detach())
torch.multiprocessing.start_processes(train, (port,), 2, start_method="fork")
"""


@pytest.mark.parametrize(("changes", "stop", "steps"), SHAPES.values(), ids=SHAPES)
def test_an_exact_script_passes(changes, stop, steps):
    write(*changes)
    result = check()
    assert (result["code"], result["stop"], result["steps"]) == (0, stop, steps), result


def test_the_second_of_two_optimizers_is_missed():
    write(*SHAPES["two optimizers"][0], (', "s": second', ""))
    result = check()
    assert (result["code"], result["step"], causes(result)) == (1, 8, [("optimizer", "second")]), result


def test_an_epoch_that_counts_from_zero_again_is_named():
    write(
        ("while step < 1_000_000:", "for epoch in range(1000):"),
        ("+ curriculum.level / 100", "+ epoch"),
    )
    result = check("--stop", 15)
    assert (result["code"], result["step"], causes(result)) == (1, 16, [("variable", "epoch")]), result


def test_ranks_with_a_mirror_pass():
    write(('"run", state,', '"run", state, mirror="mirror",'), script=ON_RANKS)
    result = check()
    assert (result["code"], result["stop"], result["steps"]) == (0, 7, 20), result
    assert os.listdir() == ["train.py"]


@pytest.mark.parametrize(("seed", "code", "ranks"), [("torch.manual_seed(step + rank); ", 0, []), ("", 1, [0, 1])])
def test_ranks_of_which_only_the_first_saves(seed, code, ranks):
    write(
        (', "total": tk.PerRank(total), "noise": tk.PerRank(noise)', ""),
        ('with tk.Checkpointer("run", state, every=100) as ckpt:', "if True:"),
        ("ckpt.restore().step", '(tk.restore(state, "last").step if os.path.exists("last") else 0)'),
        ("total += rank * torch.rand(1, generator=noise)", "pass"),
        ("model(torch.randn", f"{seed}model(torch.randn"),
        ("ckpt.maybe_save(step)", 'if rank == 0: tk.save(state, "last", step=step, group="self")'),
        script=ON_RANKS,
    )
    result = check()
    assert (result["code"], result["stop"], result["ranks"]) == (code, 7, ranks), result


def test_a_difference_on_one_rank_is_found():
    write((', "noise": tk.PerRank(noise)', ""), script=ON_RANKS)
    result = check()
    assert (result["step"], result["ranks"], result["paths"]) == (8, [1], ["total"]), result
    assert causes(result) == [("generator", "noise")]
