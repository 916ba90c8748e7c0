"""The README's first example resumes bit for bit, the docs' links lead somewhere, and they leave out no public name."""

import re

import pytest
import torch
from torch.utils.data import DataLoader

import tensorkeep as tk
from tests.docs.page import PAGES, REPOSITORY, blocks
from tests.training import assert_same, frozen, make_state

# These belong to the base classes of the frameworks and of `concurrent.futures`, which document them.
INHERITED = {
    "prepare_data_loader",
    "save_model_func_kwargs",
    "load_model_func_kwargs",
    "remove_checkpoint",
    "teardown",
    "dataloader",
    "num_batches",
    "fn",
}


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
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles], anchor


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\(docs/(\w+\.md)", PAGES["README.md"].read_text(encoding="utf-8"))
    assert {*linked, "README.md"} == PAGES.keys()


def test_the_docs_have_every_public_name_argument_and_flag():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES.values())
    public = (REPOSITORY / "tests/released/public.txt").read_text(encoding="utf-8")
    names = set(re.findall(r"(?<=[.( ])(?:--[a-z-]+|[A-Za-z]\w+)(?=[=)\n])", public))
    assert sorted(names - INHERITED - set(re.findall(r"--[a-z-]+|\w+", text))) == []


def test_the_architecture_names_only_files_that_exist():
    paths = [path for top in ("src", "tests", "examples") for path in (REPOSITORY / top).rglob("*")]
    sources = [path.as_posix() + "/" * path.is_dir() for path in paths]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", PAGES["architecture.md"].read_text(encoding="utf-8"))
    assert len(named) > 30
    assert [name for name in named if not any(source.endswith(f"/{name}") for source in sources)] == []
