"""`tensorkeep ls`."""

from typing import Any

import typer

from tensorkeep.cli import output, roots
from tensorkeep.run.history import Record
from tensorkeep.runtime import log
from tensorkeep.session.schemes import place_at


def ls(root: output.RootArgument, json: output.JsonOption = False) -> None:
    """List a root's checkpoints, oldest first.

    Of a checkpoint's size, its save wrote one part and shared the rest with the checkpoint before. Both columns are
    empty for a checkpoint of an older tensorkeep.

    If the folder has no checkpoint_<step>, checkpoints of any name are listed. Those of other tools never are.

    Exits with 1 if a manifest is damaged.
    """
    place = place_at(root)
    found = roots.survey(place, may_be_empty=True, any_name=True)
    summaries = [roots.summary(record, place.store) for record in found.records]
    if json:
        output.as_json(summaries)
    elif summaries:
        rows = [_row(record, line) for record, line in zip(found.records, summaries, strict=True)]
        output.table(["checkpoint", "step", "saved", "size", "written", "shared", "ranks", "tag", "metrics"], rows)
    elif not found.damaged:
        output.say(f"No checkpoints in {place.store.location}. Those of other tools are not listed.")
        # Accelerate and Lightning put theirs one level down.
        if "checkpoints" in place.store.list().folders:
            output.say(f"There may be some in {place.store.child('checkpoints').location}.")
    for why in (found.damaged | found.orphans).values():
        output.complain(why)
    raise typer.Exit(1 if found.damaged else 0)


def _row(record: Record, line: dict[str, Any]) -> list[object]:
    metrics = [f"{name}={value:.6g}" for name, value in line["metrics"].items()]
    return [
        record.folder or line["path"],
        "" if line["step"] is None else line["step"],
        line["created"][:19].replace("T", " "),
        log.size_text(line["size"]),
        *("" if line[part] is None else log.size_text(line[part]) for part in ("written", "shared")),
        line["ranks"],
        line["tag"] or "",
        " ".join(metrics + ["(NaN in parameters)"] * line["nan"]),
    ]
