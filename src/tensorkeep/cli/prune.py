"""`tensorkeep prune`."""

from contextlib import ExitStack
from typing import Annotated

import typer

from tensorkeep.cli import output, roots
from tensorkeep.run import folder, history
from tensorkeep.run.keep import Best, Last, MultipleOf, Policy, expired
from tensorkeep.runtime import log
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.store import committable


def _best(text: str) -> Best:
    rest, _, last = text.rpartition(":")
    count = int(last) if last.isdecimal() else 1
    metric, _, mode = (rest if last.isdecimal() else text).rpartition(":")
    if not metric or mode.lower() not in ("min", "max"):
        raise typer.BadParameter(f"{text!r} is not like val_loss:min or accuracy:max:3", param_hint="--best")
    return Best(metric, "min" if mode.lower() == "min" else "max", count)


def prune(
    root: output.RootArgument,
    keep: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep the newest N.")] = None,
    best: Annotated[
        list[str] | None, typer.Option(metavar="METRIC:min|max[:N]", help="Keep the best by a metric.")
    ] = None,
    multiple_of: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="Keep steps that are multiples of this.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    json: output.JsonOption = False,
) -> None:
    """Delete the checkpoints that no option keeps.

    The newest, the newest without NaN, and tagged checkpoints always stay.
    """
    bests = [_best(text) for text in best or ()]
    rules: list[Policy] = [
        *bests,
        *([Last(keep)] if keep else []),
        *([MultipleOf(multiple_of)] if multiple_of else []),
    ]
    if not rules:
        raise typer.BadParameter("say what to keep, with --keep, --best or --multiple-of")
    place = place_at(root)
    found, store = roots.survey(place, may_be_empty=True), place.store
    with ExitStack() as stack:
        if not dry_run:
            stack.callback(committable(store).lock())
            found = history.survey(store)
        for rule in bests:
            if not rule.select(found.records):
                raise typer.BadParameter(f"no checkpoint has the metric {rule.metric!r}", param_hint="--best")
        doomed = expired(found.records, rules)
        if not dry_run:
            store = committable(store)
            for record in doomed:
                folder.delete(record.store(store))
            # Without a lock, these may be a running writer's.
            for name in found.uncommitted if store.has_lock else ():
                folder.sweep(store.child(name))
    if json:
        output.as_json([roots.summary(record, store) for record in doomed])
        return
    verb = "Would delete" if dry_run else "Deleted"
    for record in doomed:
        output.say(f"{verb} {record.store(store).location}")
    size = log.size_text(sum(record.manifest.size for record in doomed))
    output.say(f"{verb} {len(doomed)} of {len(found.records)} checkpoints, {size}.")
