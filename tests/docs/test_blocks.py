"""Every code block of the README and the docs runs as it stands, and every example has a test."""

import importlib.util
import json
import os
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest

from tests.docs import page as pages
from tests.docs import setups
from tests.docs.page import PAGES, REPOSITORY, Page, blocks
from tests.launch import launch, outcome
from tests.minio import minio, s3_root  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")

# Each example, and the test file that runs it.
EXAMPLES = {
    "accelerate_training.py": "integrations/accelerate/test_project.py",
    "deepspeed_zero.py": "integrations/deepspeed_call_cases.py",
    "fsdp2.py": "ranks/test_torchrun.py",
    "lightning_training.py": "integrations/lightning/test_trainer.py",
    "lora_finetuning.py": "integrations/transformers/test_example.py",
    "read_tensor.py": "engine/sizes.py",
    "restarts.py": "ranks/test_nodes.py",
    "seams.py": "docs/test_seams.py",
}


def run(name, folder, bucket=None):
    page, setup = Page(name, bucket), vars(setups).get(Path(name).stem.lower())
    with chdir(folder), mock.patch.dict(os.environ), page.cleanup:
        os.environ.pop("TENSORKEEP_TOKEN", None)
        with contextmanager(setup)(page) if setup else nullcontext():
            page.run()


def ranks(folder):
    run("ranks.md", folder)


def peers(folder):
    bucket, settings = json.loads((folder / "bucket.json").read_text())
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    with mock.patch.dict(os.environ, others | settings, clear=True):
        run("peers.md", folder, bucket)


def deepspeed(folder):
    (folder / "deepspeed").mkdir(exist_ok=True)
    run("deepspeed.md", folder / "deepspeed")


ON_RANKS = {f"{case.__name__}.md": case for case in (ranks, peers, deepspeed)}


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory, minio):  # noqa: F811
    folder = tmp_path_factory.mktemp("docs")
    (folder / "bucket.json").write_text(json.dumps([minio.new_root(), minio.environment]))
    return launch(2, list(ON_RANKS.values()), folder)


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name) and name not in ON_RANKS])
def test_a_pages_blocks_run(name, tmp_path, request):
    needs_bucket = any("s3://" in block.content for block in blocks(name))
    run(name, tmp_path, request.getfixturevalue("s3_root") if needs_bucket else None)


@pytest.mark.parametrize("name", ON_RANKS)
def test_a_pages_blocks_run_on_two_ranks(name, request):
    if name == "deepspeed.md" and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed: run .ci/install-deepspeed")
    outcome(request.getfixturevalue("on_ranks")[ON_RANKS[name].__name__])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\ntk.lod('a')\n```", "lod"),
        ("- a list\n\n  ```yaml\n  a: 1\n  ```", "Nothing runs this block"),
        ("    indented()", "Nothing runs this block"),
        ("```pycon\n>>> 1 + 1\n3\n```", "Expected"),
        ("```sh\nls\n```", "Nothing runs this command"),
        ("```sh\nmake tests\n```", "make tests"),
        ("```sh\ntensorkeep ls nothing\n```", "tensorkeep ls nothing"),
        ("```console\n$ tensorkeep ls .\nthree checkpoints\n```", "No checkpoints"),
        ("```python\nroot = 's3://other/run'\n```", "outside the test"),
        ("```python\nroot = '/scratch/run'\n```", "outside the test"),
    ],
)
def test_a_new_block_that_is_wrong_or_unknown_fails(text, complaint, tmp_path, monkeypatch):
    (tmp_path / "new.md").write_text(text)
    monkeypatch.setitem(pages.PAGES, "new.md", tmp_path / "new.md")
    with pytest.raises((AssertionError, AttributeError, pytest.fail.Exception), match=complaint):
        run("new.md", tmp_path)


def test_every_example_is_run_by_a_test():
    assert {path.name for path in (REPOSITORY / "examples").glob("*.py")} == EXAMPLES.keys()
    for example, test in EXAMPLES.items():
        assert f"examples/{example}" in (REPOSITORY / "tests" / test).read_text(encoding="utf-8")
