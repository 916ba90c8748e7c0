"""Three ranks lose the network and get it back. Run it in a network namespace of its own: it takes loopback down."""

import socket
import subprocess
import sys
import time

import pytest
import torch.distributed as dist

import tensorkeep as tk
from benchmarks.harness import ranks
from tensorkeep.ranks import exchange, liveness


def gather(group):
    with group.exchange("save") as own:
        return own.ask(group.rank, list)


def flags(group):
    time.sleep(3 * (group.rank == 2))
    with group.exchange_in_series("maybe_save") as own:
        return own.ask(group.rank, list)


def main(file):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    exchange.UNREACHABLE_AFTER = 2
    liveness.KEEPALIVE, liveness.CONNECT_TIMEOUT = dict.fromkeys(liveness.KEEPALIVE, 1), 1
    groups = [ranks.join(dist.FileStore(file), rank, (0, 1, 2), timeout=3600) for rank in range(3)]
    for _ in range(2):
        assert ranks.each(gather, groups) == [[0, 1, 2]] * 3

    subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
    while not all(group.dead() for group in groups):
        time.sleep(0.05)
    # The store is a file, so messages still arrive.
    assert ranks.each(flags, groups) == ranks.each(gather, groups) == [[0, 1, 2]] * 3
    for group in groups:
        with pytest.raises(tk.RankError, match="cannot be reached"):
            gather(group)

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    quiet = time.monotonic()
    # A rank tells of what it has seen half a second later.
    while time.monotonic() < quiet + 2:
        quiet = time.monotonic() if any(group.dead() for group in groups) else quiet
        time.sleep(0.05)
    assert ranks.each(gather, groups) == [[0, 1, 2]] * 3


if __name__ == "__main__":
    main(sys.argv[1])
