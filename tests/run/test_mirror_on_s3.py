"""The mirror and `tensorkeep copy` with a real S3 server, behind a proxy that fails when told to."""

import pytest
import torch
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep.cli import app
from tensorkeep.session.schemes import place_at
from tests.roots import contents, fill, resumed, steps, weights
from tests.run.mirrors import arrived, copy, largest, lora, save, until
from tests.storage.proxy import COMMIT, LISTING, PART
from tests.training import assert_same, flip

pytestmark = pytest.mark.filterwarnings("ignore:The mirror .* cannot take")


@pytest.fixture
def options(s3_root, proxy):
    """The Checkpointer goes through the proxy. The test's own looks go straight to the server."""
    return {"mirror": s3_root, "storage_options": proxy.options}


def test_a_fresh_machine_goes_on_from_s3_and_keep_applies_there(root, tmp_path, s3_root, options):
    fill(root, [{"step": 1, "tag": "one"}, 2, 3], keep=1, **options)
    state = weights()
    with tk.Checkpointer(tmp_path / "fresh", state, keep=1, **options) as ckpt:
        assert ckpt.restore().step == 3 and state["w"].tolist() == [3] * 8
        save(ckpt, state, 4)

    assert place_at(s3_root).store.list().folders == ["checkpoint_1", "checkpoint_4"]
    assert resumed(s3_root) == 4


def test_a_root_on_s3_can_have_a_folder_as_its_mirror(root, s3_root):
    fill(s3_root, [1, 2, 3], keep=1, mirror=root)

    assert steps(root) == [3] and resumed(root) == 3
    assert place_at(s3_root).store.list().folders == ["checkpoint_3"]


def test_a_frozen_base_crosses_the_network_once(root, s3_root, proxy, options):
    for step, state in lora(root, 3, keep=1, **options):
        arrived(s3_root, step)
        wanted = state["base"].data

    assert 1 << 21 < sum(request.sent + request.received for request in proxy.requests) < 1.2 * (1 << 21)
    assert_same(tk.load(s3_root)["base"], wanted)


def test_a_stalled_mirror_holds_up_no_save(root, s3_root, proxy, options):
    state = weights()
    with tk.Checkpointer(root, state, keep=1, **options) as ckpt:
        proxy.spoil(r"^PUT", "stall", times=1)
        for step in range(1, 5):
            save(ckpt, state, step)
            proxy.wait_for(r"^PUT")
        assert steps(s3_root) == []
        proxy.unstall.set()

    assert steps(s3_root) == [4] and resumed(s3_root) == 4


def test_an_outage_in_mid_upload_is_outlasted_and_so_is_a_lost_reply(root, s3_root, proxy, options, recwarn):
    state = {"w": torch.randn(5 << 20)}
    with tk.Checkpointer(root, state, **options) as ckpt:
        proxy.spoil(PART, "busy", after=1)
        ckpt.save(1).result()
        until(lambda: len(recwarn))
        proxy.heal()
        lost = proxy.spoil(COMMIT, "lost", times=1)

    assert "503" in str(recwarn[0].message) and lost.hits == 1
    assert_same(tk.load(s3_root), state)
    assert not proxy.upstream.open_uploads()


def test_a_listing_that_fails_is_no_fresh_start_and_close_reports_it(root, proxy, options):
    proxy.spoil(LISTING, "busy")
    ckpt = tk.Checkpointer(root, weights(), **options)
    with pytest.raises(tk.StorageError, match=r"cannot be listed.*503"):
        ckpt.restore()

    ckpt.save(1).result()
    with pytest.raises(tk.StorageError, match=r"lacks checkpoint_1.*503"):
        ckpt.close()


def test_of_two_writers_the_one_that_finds_the_others_commit_stops_before_it_prunes(root, tmp_path, s3_root):
    state = weights()
    first = tk.Checkpointer(root, state, keep=1, mirror=s3_root)
    save(first, state, 1)
    arrived(s3_root, 1)
    fill(tmp_path / "second", [7], mirror=s3_root)
    save(first, state, 2)

    with pytest.raises(tk.StorageError, match="checkpoint_7 from another writer"):
        first.close()
    assert steps(s3_root) == [1, 7]


def test_a_root_goes_to_s3_across_it_and_back_unchanged(root, tmp_path, s3_root):
    list(lora(root, 2))
    tk.save({"big": torch.randn(9 << 20)}, root / "checkpoint_0", step=0)

    up, across = copy(root, s3_root), copy(s3_root, f"{s3_root}2")
    copy(f"{s3_root}2", tmp_path / "back")

    assert contents(tmp_path / "back") == contents(root)
    assert [line["sent"] > 1 << 21 for line in up] == [True, True, False]
    assert sum(line["sent"] for line in across) < 1 << 20
    assert {line["outcome"] for line in copy(root, s3_root)} == {"present"}


def test_damage_in_mid_file_leaves_nothing_on_s3(root, s3_root, minio):
    tk.save({"big": torch.randn(9 << 20)}, root)
    flip(largest(root), 30 << 20)

    assert "wrong checksum in big" in copy(root, s3_root, code=1)[0]["problem"]
    assert not any(place_at(s3_root).store.list()) and not minio.open_uploads()


def test_import_reads_and_writes_urls_and_export_reads_them(s3_root, tmp_path):
    def run(*words):
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code

    state = {"w": torch.arange(5.0)}
    torch.save(state, tmp_path / "in.pt")
    place_at(s3_root).store.put("in.pt", (tmp_path / "in.pt").read_bytes())

    assert run("import", f"{s3_root}/in.pt", f"{s3_root}/ours") == 0
    assert run("export", f"{s3_root}/ours", tmp_path / "out.pt", "--to", "torch") == 0
    with pytest.raises(tk.UnsupportedError, match="local path"):
        run("export", f"{s3_root}/ours", f"{s3_root}/out.pt", "--to", "torch")

    assert_same(dict(torch.load(tmp_path / "out.pt")["model"]), state)
