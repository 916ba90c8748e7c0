from contextlib import ExitStack, closing

import pytest

from tensorkeep.peers.served import RootServer
from tensorkeep.session.schemes import place_at


@pytest.fixture
def serve(monkeypatch):
    """`serve(root)` serves it from this process, on a free port of loopback unless told which."""
    monkeypatch.delenv("TENSORKEEP_TOKEN", raising=False)
    with ExitStack() as stack:

        def start(root, port=0, lease=600, **options):
            return stack.enter_context(
                closing(RootServer(place_at(root).store, "127.0.0.1", port, lease=lease, **options))
            )

        yield start
