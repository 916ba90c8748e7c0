"""`tensorkeep show`."""

from tensorkeep.cli import output
from tensorkeep.format import paths
from tensorkeep.runtime import log
from tensorkeep.session.reader import open_newest
from tensorkeep.session.schemes import place_at


def show(path: output.PathArgument, only: output.OnlyOption = None, json: output.JsonOption = False) -> None:
    """Show what a checkpoint holds, with shapes, dtypes and sizes. No tensor is read."""
    checkpoint = open_newest(place_at(path))

    from tensorkeep.cli import leaves
    from tensorkeep.state.selection import Selection

    selection = Selection(only or None)
    stored, _ = selection.apply(checkpoint.tree)
    selection.check_used(checkpoint.path)
    about = {
        "path": checkpoint.path,
        "step": checkpoint.manifest.step,
        "tag": checkpoint.manifest.tag,
        "metrics": checkpoint.manifest.numbers(),
    }
    if json:
        found = [{"path": paths.join(keys), **leaves.describe(leaf)} for keys, leaf in leaves.selected(stored).items()]
        output.as_json({**about, "size": leaves.size(stored), "leaves": found})
        return
    output.say("  ".join(f"{name} {value}" for name, value in about.items() if value not in (None, {})))
    output.table([".", log.size_text(leaves.size(stored)), ""], leaves.rows(stored))
