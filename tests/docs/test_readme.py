"""The README's first example resumes bit for bit, the docs' links lead somewhere, and they leave out no public name."""

import re

import pytest
import torch
from torch.utils.data import DataLoader

import tensorkeep as tk
from tests.docs.page import PAGES, REPOSITORY, blocks
from tests.training import assert_same, frozen, make_state

PUBLIC = (REPOSITORY / "tests/released/public.txt").read_text(encoding="utf-8").splitlines()


def run_example(stop_at=None):
    code = blocks("README.md")[0].content
    names = make_state() | {"DataLoader": DataLoader, "dataset": torch.randn(96, 8), "epochs": 2}

    def train_step(batch):
        names["optim"].zero_grad()
        names["model"](batch).square().mean().backward()
        names["optim"].step()
        if names["step"] + 1 == stop_at:
            names["ckpt"].save(stop_at)
            raise KeyboardInterrupt

    names["train_step"] = train_step
    exec(code, names)
    return names["step"], frozen({"model": names["model"], "optim": names["optim"]})


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "error::tensorkeep.CheckpointWarning")
def test_the_first_example_trains_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calm = run_example()
    with pytest.raises(KeyboardInterrupt):
        run_example(stop_at=4)
    assert tk.open("runs/gpt2").step == 4
    assert_same(run_example(), calm)


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor.startswith("tensorkeep."):
            assert file.name == "api.md" and anchor in PUBLIC, anchor
        elif anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles], anchor


@pytest.mark.parametrize("name", ["README.md", "index.md"])
def test_the_readme_and_the_index_lead_to_every_page(name):
    linked = re.findall(r"\((?:docs/)?([a-z]+\.md)", PAGES[name].read_text(encoding="utf-8"))
    assert {*linked, name, "README.md"} == PAGES.keys()


def test_the_reference_has_every_public_name():
    """A directive brings in all that is below the name. tests/api/test_reference.py checks the docstrings."""
    directives = re.findall(r"^::: (.*)", PAGES["api.md"].read_text(encoding="utf-8"), re.MULTILINE)
    names = {line.partition("(")[0] for line in PUBLIC if line.startswith("tensorkeep.")}
    assert sorted(name for name in names if not any(f"{name}.".startswith(f"{top}.") for top in directives)) == []


def test_the_docs_have_every_command_and_flag():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES.values())
    words = {line.split()[-1] for line in PUBLIC if line.startswith("tensorkeep ")}
    assert sorted(words - set(re.findall(r"--[a-z-]+|\w+", text))) == []


def test_the_architecture_names_only_files_that_exist():
    paths = [path for top in ("src", "tests", "examples") for path in (REPOSITORY / top).rglob("*")]
    sources = [path.as_posix() + "/" * path.is_dir() for path in paths]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", PAGES["architecture.md"].read_text(encoding="utf-8"))
    assert len(named) > 30
    assert [name for name in named if not any(source.endswith(f"/{name}") for source in sources)] == []
