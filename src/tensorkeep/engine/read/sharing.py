"""Each index is read by one rank, which passes it on. Under DDP every rank needs them all.

Each rank still reads rank 0's itself. It reads those that it needs by itself if they total more than 64 MiB, and all
of them if it has a key such as `dp_rank_3` that another rank stored.
"""

from tensorkeep.engine.read.metadata import each
from tensorkeep.engine.read.native import NativeSource
from tensorkeep.engine.read.source import Source
from tensorkeep.ranks.client import PART
from tensorkeep.ranks.exchange import Exchange

# The most that the rendezvous store holds for this. Indexes are larger only if each rank has a part of every tensor,
# and then a rank needs few of them.
_MOST_BYTES = 1 << 26


def share_indexes(source: Source, exchange: Exchange) -> None:
    """`source` may be read once the exchange has had another round, and for as long as it lasts."""
    if not isinstance(source, NativeSource) or exchange.size == 1 or source.ranks == 1:
        return
    mine, tables = range(exchange.rank, source.ranks, exchange.size), {}
    limit = min(_MOST_BYTES // source.ranks, PART)

    def fetch(rank: int) -> None:
        table = source.metadata.encoded_table(rank)
        tables[f"{source.attempt}/{rank}"] = table if len(table) <= limit else b""

    if mine:
        each(fetch, mine)
        exchange.publish(tables)
    attempt = source.attempt
    source.metadata.shared = lambda ranks: exchange.collect([f"{attempt}/{rank}" for rank in ranks])
