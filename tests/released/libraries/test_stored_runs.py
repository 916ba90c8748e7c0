from pathlib import Path

import pytest

import tensorkeep as tk
from tests.released.libraries import samples

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")

FOLDER = Path(__file__).parents[1] / "version-1"


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_stream_goes_on_with_the_rows_that_were_in_its_buffer(workers):
    whole = [batch["n"].tolist() for batch in samples.stream(workers)]
    loader = tk.resumable(samples.stream(workers))
    assert tk.restore({"data": loader}, FOLDER / f"stream-{workers}").inexact == []
    assert [batch["n"].tolist() for batch in loader] == whole[samples.TAKEN :]
    assert [batch["n"].tolist() for batch in loader] == whole


def test_a_fit_goes_on_with_its_next_epoch():
    resumed, whole = samples.fit(2, FOLDER / "lightning"), samples.fit(2)
    assert resumed.global_step == 4
    assert resumed.model.weight.item() == whole.model.weight.item()
