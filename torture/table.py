"""The campaign's table, in Markdown: a line for each fault and a column for each contender."""

from torture.harness.contenders import CONTENDERS
from torture.harness.rows import Outcome, Row

# By fault and contender.
Cells = dict[tuple[str, str], str]


def cell(row: Row) -> str:
    text = f"{row.counts.get(Outcome.RIGHT, 0):,} of {row.trials:,} right"
    others = [
        f"{kind.value} {row.counts[kind]:,}" for kind in Outcome if kind != Outcome.RIGHT and row.counts.get(kind)
    ]
    if others:
        text += f"; **{', '.join(others)}**"
    return f"{text} ({row.note})" if row.note else text


def markdown(cells: Cells) -> str:
    tried = {name for _, name in cells}
    names = [contender.name for contender in CONTENDERS if contender.name in tried]
    lines = [["fault", *names], ["---"] * (len(names) + 1)]
    for fault in dict.fromkeys(fault for fault, _ in cells):
        lines.append([fault, *(cells.get((fault, name), "-") for name in names)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
