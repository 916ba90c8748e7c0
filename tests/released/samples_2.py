"""The states in the samples of format version 2. `python -m tests.released.samples_2 FOLDER NAME...` writes them.

Those beside this file must never be written again.
"""

import sys
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import torch

import tensorkeep as tk


@dataclass
class Progress:
    step: int

    def __post_init__(self):
        self.seen = torch.full((2,), 8 * self.step)


def objects(n):
    tk.register_type(Fraction, Fraction.as_integer_ratio, lambda pair: Fraction(*pair))
    return {
        "scalars": [UUID(int=n), Decimal(f"-{n}.50")],
        "namespace": SimpleNamespace(n=n),
        "dataclass": Progress(n),
        "registered": Fraction(n, 7),
    }


def configs(n):
    import pydantic
    from omegaconf import OmegaConf

    whole = OmegaConf.create({"n": n, "out": "???", "model": {"width": "${n}"}, "sizes": [n] * n})
    OmegaConf.set_struct(whole, True)
    model = pydantic.create_model("Settings", n=(int, ...), seed=(int, 0), __module__="samples")
    return {"whole": whole, "part": whole.model, "list": OmegaConf.create([n]), "pydantic": model(n=n)}


if __name__ == "__main__":
    from tests.released import samples_2

    for name in sys.argv[2:]:
        tk.save(getattr(samples_2, name)(3), Path(sys.argv[1], name))
