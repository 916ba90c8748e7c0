"""`tensorkeep history`."""

import json
import math
import os
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from torch import nn

import tensorkeep as tk
from tensorkeep.cli.history.sparkline import BARS, sparkline
from tensorkeep.engine.read.native import NativeSource
from tests.roots import file_of, fill
from tests.training import flip

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.CheckpointWarning")


def saved(root, states):
    for step, state in enumerate(states, 1):
        tk.save(state, root / f"checkpoint_{step}", step=step)
    return root


def norms(result):
    return {tensor["path"]: tensor["norms"] for tensor in result.data["tensors"]}


def row(result, name):
    return next(line for line in result.out.splitlines() if line.split()[:1] == [name])


@pytest.fixture
def diverged(root):
    """SGD on one layer of several, with a rate at which each step overshoots further. Returns the first bad step."""
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(14))
    groups = [{"params": layer.parameters(), "lr": 50 if at == 9 else 0.01} for at, layer in enumerate(model)]
    optim, inputs, bad = torch.optim.SGD(groups, momentum=0.5), torch.randn(16, 4), []
    with tk.Checkpointer(root, {"model": model, "optim": optim}) as ckpt:
        for step in range(1, 41):
            optim.zero_grad()
            loss = sum(layer(inputs).square().mean() for layer in model)
            loss.backward()
            optim.step()
            if step % 4 == 0:
                ckpt.save(step, metrics={"loss": loss.item(), "$a_$b$": step})
                bad += [step] * (not model[9].weight.isfinite().all())
    assert 4 < bad[0] < 40
    return bad[0]


def test_it_tells_when_and_where_a_run_blew_up(diverged, root, run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    shown, listed = run("history", root), run("history", root, "--json")
    assert (shown.code, shown.err) == (0, "")
    lines = shown.out.splitlines()
    assert (
        lines[next(at for at, line in enumerate(lines) if line.startswith("matrices")) + 1].split()[0]
        == "model/9.weight"
    )
    bars = row(shown, "model/9.weight").split()[1]
    assert len(bars) == 10 and bars.index("!") == diverged // 4 - 1 and bars.strip("!")[:: bars.index("!") - 1] == "▁█"
    assert f"in a tensor is at step {diverged}: model/9.weight, optim/" in shown.out
    assert lines[-1].endswith(f"checkpoint_{diverged - 4}") and "!" in row(shown, "loss")
    first = listed.data["first_nonfinite"]
    assert first["tensors"]["step"] == diverged and first["metrics"]["names"] == ["loss"]
    assert set(first["tensors"]["names"]) == {"model/9.weight", "optim/state/model.9.weight/momentum_buffer"}
    for checkpoint, norm in zip(tk.checkpoints(root), norms(listed)["model/9.weight"], strict=True):
        wanted = checkpoint["model/9.weight"].double().norm().item()
        assert norm == (pytest.approx(wanted, rel=1e-12) if math.isfinite(wanted) else None)
    assert list(norms(run("history", root, "--json", "--only", "model/3.*"))) == ["model/3.weight"]
    assert "No tensor that was read has" in run("history", root, "--only", "model/3.*").out
    assert run("history", root, "--only", "modle").code == 2


def test_the_picture_names_the_culprit(diverged, root, run, tmp_path, monkeypatch):
    matplotlib = pytest.importorskip("matplotlib")
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    assert run("history", root, "--plot", tmp_path / "run.svg").code == 0
    text = (tmp_path / "run.svg").read_text()
    assert f"at step {diverged}: model/9.weight" in text and ">$a_$b$<" in text
    bare = tk.save({"epoch": 1}, tmp_path / "bare").path
    assert run("history", bare, "--plot", tmp_path / "bare.png").code == 0
    assert (tmp_path / "bare.png").read_bytes().startswith(b"\x89PNG")
    for name, why in (("run.txt", "ends in its format"), ("nowhere/run.png", "no folder")):
        refused = run("history", root, "--plot", tmp_path / name)
        assert (refused.code, refused.out) == (2, "") and why in refused.err


def test_a_plot_without_the_extra_is_refused_before_the_root_is_read(root, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = run("history", root, "--plot", "run.png")
    assert result.code == 1 and "[plot]" in result.err


def test_checkpoints_of_any_name_and_without_steps_go_by_their_names(root, run):
    for name, value in (("warm.ckpt", 1.0), ("last.ckpt", math.nan)):
        tk.save({"x": torch.tensor(value)}, root / name)
    shown = run("history", root).out
    assert "2 checkpoints, warm.ckpt to last.ckpt" in shown and "in a tensor is at last.ckpt: x." in shown


def test_a_trainers_log_gives_what_is_new_in_it_and_a_broken_one_nothing(root, run):
    lines = [{"step": 1, "loss": 2.0, "eval_loss": 3.0, "eval_runtime": 9}, {"step": 2, "loss": math.nan}]
    logs = [json.dumps({"log_history": lines[:count]}) for count in (1, 2)] + ["{", '{"log_history": [1]}']
    saved(root, [{"x": 1}] * len(logs))
    for step, text in enumerate(logs, 1):
        (root / f"checkpoint_{step}/trainer_state.json").write_text(text)
    assert run("history", root, "--json").data["metrics"] == [
        {"name": "loss", "values": [2, None, None, None], "nonfinite": [1]},
        {"name": "eval_loss", "values": [3, None, None, None], "nonfinite": []},
    ]


def test_norms_neither_overflow_nor_vanish(root, run):
    values = {"half": (torch.half, 6e4), "float": (torch.float, 3e38), "huge": (torch.double, 1e300)}
    values |= {"tiny": (torch.double, 1e-300), "f8": (torch.float8_e5m2, 4), "complex": (torch.cfloat, 3e30 + 4e30j)}
    state = {
        name: torch.tensor([value] * 100, dtype=torch.cdouble if name == "complex" else torch.double).to(dtype)
        for name, (dtype, value) in values.items()
    }
    result = run("history", saved(root, [state]), "--json")
    assert norms(result) == {k: [pytest.approx(10 * abs(v), rel=1e-6, abs=0)] for k, (_, v) in values.items()}
    assert result.data["first_nonfinite"] == {"metrics": None, "tensors": None}


def test_tensors_may_come_go_and_change_shape(root, run):
    tied = torch.ones(4)
    saved(
        root,
        [
            {"grows": torch.ones(4), "goes": tied, "twin": tied},
            *({"grows": torch.ones(9), "comes": torch.ones(1) * n} for n in (0, 2)),
        ],
    )
    wanted = {"grows": [2, 3, 3], "goes": [2, None, None], "comes": [None, 0, 2]}
    assert norms(run("history", root, "--json")) == wanted
    shown = run("history", root)
    assert "new shape at step 2" in row(shown, "grows") and row(shown, "comes").split()[1] == "·▁█"
    assert "No tensor has a NaN" in shown.out


def test_biases_that_start_near_zero_do_not_crowd_out_a_weight(root, run):
    def state(step):
        return {f"{at}.bias": torch.ones(2) * 100**step for at in range(20)} | {"weight": torch.ones(2, 2) * (1 + step)}

    assert row(run("history", saved(root, map(state, range(2)))), "weight").split()[1:5] == ["▁█", "2", "4", "2x"]


def test_a_masks_infinities_are_no_fault_but_a_weights_are(root, run, tmp_path):
    mask, late = torch.tensor([0, -math.inf]), [torch.ones(2), torch.tensor([1, math.inf])]
    result = run("history", saved(root, [{"mask": mask, "late": one} for one in late]))
    assert "do not count: mask." in result.out and "in a tensor is at step 2: late." in result.out
    result = run("history", saved(tmp_path / "other", [{"w": nn.Parameter(mask)}] * 2))
    assert "in a tensor is at step 1: w." in result.out and "last checkpoint before" not in result.out


def test_unchanged_tensors_are_read_once(root, run, monkeypatch):
    state = {"base": nn.Parameter(torch.ones(1 << 20), requires_grad=False), "w": nn.Parameter(torch.zeros(4))}
    with tk.Checkpointer(root, state) as ckpt:
        for step in range(4):
            state["w"].data.fill_(step)
            state["base"].data[-1] = step < 3
            ckpt.save(step)
    asked, read = [], NativeSource.read
    monkeypatch.setattr(
        NativeSource, "read", lambda s, reads: (asked.extend(r.stored.name for r in reads), read(s, reads))
    )
    found = norms(run("history", root, "--json"))
    assert found == {"w": [0, 2, 4, 6], "base": [1024] * 3 + [pytest.approx((2**20 - 1) ** 0.5, rel=1e-12)]}
    assert (asked.count("base"), asked.count("w")) == (2, 4)


def test_it_goes_on_past_pruned_and_damaged_checkpoints_and_says_so(root, run, monkeypatch):
    fill(root, [{"step": step, "metrics": {"loss": step}} for step in range(1, 6)])
    read = NativeSource.read
    with monkeypatch.context() as patch:
        prune = lambda: shutil.rmtree(root / "checkpoint_2", ignore_errors=True)  # noqa: E731
        patch.setattr(NativeSource, "read", lambda source, reads: (prune(), read(source, reads)))
        result = run("history", root, "--json")
    assert result.code == 0 and "checkpoint_2 are left out: it was pruned" in result.err
    assert [norm is None for norm in norms(result)["w"]] == [False, True, False, False, False]
    assert result.data["metrics"][0]["values"] == [1, 2, 3, 4, 5]
    flip(file_of(root / "checkpoint_3", "*.safetensors"))
    flip(root / "checkpoint_4/manifest.json")
    result = run("history", root)
    assert result.code == 1 and "wrong checksum" in result.err and "checkpoint_4/manifest.json" in result.err
    assert row(result, "w").split()[1] == "▁·█" and "No tensor that was read" in result.out


def test_a_spike_shows_among_more_checkpoints_than_columns(root, run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    fill(root, [{"step": step, "weight": 50 if step == 31 else 1} for step in range(45)])
    result = run("history", root)
    assert len(row(result, "w")) <= 80 and row(result, "w").split()[1].strip("▁") == "█"
    assert "checkpoints to a column" in result.out


def test_long_names_stay_whole_and_push_no_row_past_the_terminals_edge(root, run, monkeypatch):
    names = ["w", "transformer.layers.11.self_attn.out_proj.weight", "\u65e5" * 20, "[/b]" + "\x1b" * 9]
    for step in range(1, 31):
        state = {name: torch.full((2, 2), step**5 / 7 if step < 30 else math.nan) for name in names}
        tk.save(state, root / f"checkpoint_{step}000", step=1000 * step)
    shown = ["w", names[1], names[2], r"[\/b]" + r"\x1b" * 9]
    for columns in (80, 100, 130, 200):
        monkeypatch.setenv("COLUMNS", str(columns))
        table = run("history", root).out.split("\n\n")[1].splitlines()
        assert max(map(cell_len, table)) <= columns
        assert sum(line.split()[0] in shown for line in table) == 4
        assert len({cell_len(line[: line.index("!")]) for line in table if "NaN at step 30000" in line}) == 1
    assert len(table) == 5


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.none() | st.floats(), min_size=1, max_size=30), st.integers(1, 40))
def test_a_sparkline_fits_keeps_the_order_and_hides_no_nan(values, width):
    line = sparkline(values, width)
    assert len(line) == min(width, len(values))
    assert ("!" in line) == any(value is not None and not math.isfinite(value) for value in values)
    if width >= len(values):
        heights = [bar for _, bar in sorted(pair for pair in zip(values, line, strict=True) if pair[1] in BARS)]
        assert heights == sorted(heights)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(root):
    fill(root, [1, 2])
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "tensorkeep", "history", root]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.set_blocking(ours, False)
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    assert done.returncode == 0 and b"Reading" in shown and b"Reading" not in done.stdout
