"""`tensorkeep prune`."""

from contextlib import ExitStack
from typing import Annotated

import typer

from tensorkeep.cli import output, roots
from tensorkeep.run import folder, history, pruning
from tensorkeep.run.drafts import Contents
from tensorkeep.run.keep import Best, Last, MultipleOf, Policy
from tensorkeep.runtime import log
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.store import committable


def _best(text: str) -> Best:
    rest, _, last = text.rpartition(":")
    if not (rule := output.best(rest, int(last)) if last.isdecimal() else output.best(text)):
        raise typer.BadParameter(f"{text!r} is not like val_loss:min or accuracy:max:3", param_hint="--best")
    return rule


def prune(
    root: output.RootArgument,
    keep: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep the newest N checkpoints.")] = None,
    best: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METRIC:min|max[:N]", help="Keep the best N by a metric, or the best one. May be repeated."
        ),
    ] = None,
    multiple_of: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="Keep steps that are multiples of this.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    json: output.JsonOption = False,
) -> None:
    """Delete the checkpoints that no option keeps.

    The newest, the newest without NaN, and tagged checkpoints always stay. So do folders that are not called
    checkpoint_<step>. It also deletes what killed saves have left.

    It checks that the checkpoints which stay have all their files, but does not read them: run verify first if in
    doubt. On a disk it is refused while a job saves to the root.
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
    found, store = roots.survey(place, may_be_empty=True), committable(place.store)
    with ExitStack() as stack:
        if not dry_run:
            stack.callback(store.lock())
            found = history.survey(store)
        for rule in bests:
            if not rule.select(found.records):
                raise typer.BadParameter(f"no checkpoint has the metric {rule.metric!r}", param_hint="--best")
        verdict = pruning.judge(store, found.records, rules)
        for key, lack in verdict.incomplete.items():
            if key not in verdict.changed:
                output.complain(f"warning: {key[0]} is incomplete, and does not count: {lack}")
        for why in found.orphans.values():
            output.complain(f"warning: {why}. It stays.")
        doomed = verdict.expired if dry_run else pruning.delete(store, verdict.expired)
        leftovers = [name for name in sorted(found.drafted) if Contents(store.child(name)).dead]
        for name in [] if dry_run else leftovers + found.empty:
            folder.sweep(store.child(name))
    if json:
        output.as_json([roots.summary(record, store) for record in doomed])
        return
    verb = "Would delete" if dry_run else "Deleted"
    for record in doomed:
        output.say(f"{verb} {record.store(store).location}")
    for name in leftovers:
        output.say(f"{verb} what a killed save or deletion has left in {store.child(name).location}")
    size = log.size_text(sum(record.manifest.size for record in doomed))
    output.say(f"{verb} {len(doomed)} of {len(found.records)} checkpoints, {size}.")
