"""torchtitan's own `states`, given to `tk.save` and `tk.restore` as they are."""

import pytest
import torch.distributed.checkpoint as dcp

import tensorkeep as tk
from tests.integrations.dcp import titan
from tests.launch import launch, outcome

pytestmark = [
    pytest.mark.skipif(not titan.FOLDER.exists(), reason="torchtitan is not installed: run .ci/install-torchtitan"),
    pytest.mark.timeout(1000),
]


def stages_to_fsdp2_and_back(folder):
    def restore(layout, path, **options):
        built = titan.trainer(folder, "other", layout, dcp, seed=1)
        restored = tk.restore(built.checkpointer.states, path, **options)
        assert (restored.missing, restored.unexpected, restored.inexact) == ([], [], [])
        built.close()
        return built

    titan.train(source := titan.trainer(folder, "run", "pipeline", dcp))
    ours = tk.save(source.checkpointer.states, folder / "ours")
    theirs = folder / f"run/checkpoint/step-{titan.STEPS}"
    assert list(theirs.glob("*.distcp"))
    # Its loader refuses another number of data-parallel ranks.
    found = [restore("fsdp", path, skip="dataloader") for path in (ours, theirs)]
    found.append(restore("pipeline", tk.save(found[0].checkpointer.states, folder / "back"), skip="dataloader"))
    found.append(restore("pipeline", theirs))
    return [titan.bits(built) for built in (source, *found)]


def test_weights_moments_and_steps_come_back_under_another_layout(tmp_path):
    titan.write_assets(tmp_path)
    first, second = outcome(launch(2, [stages_to_fsdp2_and_back], tmp_path, timeout=900)["stages_to_fsdp2_and_back"])
    # Pipeline stages each have a part of the names.
    expected, *found = (one | other for one, other in zip(first, second, strict=True))
    assert expected["step"] == titan.STEPS
    assert found == [expected] * 4
