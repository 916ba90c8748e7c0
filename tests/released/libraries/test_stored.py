from pathlib import Path

from omegaconf import OmegaConf

import tensorkeep as tk
from tests.released import samples_2


def test_configs_open_and_are_restored():
    path, stored = Path(__file__).parents[1] / "version-2" / "configs", samples_2.configs(3)
    loaded = tk.load(path)
    assert repr(loaded) == repr(stored | {"pydantic": {"n": 3, "seed": 0}})
    assert OmegaConf.is_struct(loaded["whole"]) and loaded["part"].width == 3
    live = samples_2.configs(0)
    assert tk.restore(live, path).inexact == []
    assert repr(live) == repr(stored) and live["pydantic"].model_fields_set == {"n"}
