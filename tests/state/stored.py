"""What a checkpoint looks like from outside: its version, and what the commands make of it."""

import json
import warnings

import torch
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep import cli


class Holder:
    """Has a `state_dict` of whatever it is given."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def version(folder):
    return json.loads((folder / "manifest.json").read_text())["version"]


def shown(folder):
    """By path: a value's text, or a tensor's shape."""
    leaves = json.loads(CliRunner().invoke(cli.app, ["show", str(folder), "--json"]).stdout)["leaves"]
    return {leaf["path"]: leaf.get("value", leaf.get("shape")) for leaf in leaves}


def differing(old, new):
    changes = json.loads(CliRunner().invoke(cli.app, ["diff", str(old), str(new), "--json"]).stdout)["changes"]
    return [change["path"] for change in changes]


def exported(folder):
    file = folder.with_suffix(".pt")
    with warnings.catch_warnings(action="ignore"):
        tk.export(folder, file, to="torch")
    return torch.load(file, weights_only=True)
