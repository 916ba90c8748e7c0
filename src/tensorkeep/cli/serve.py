"""`tensorkeep serve`."""

import signal
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.session.schemes import place_at

DEFAULT_BIND = "127.0.0.1:7470"


def serve(
    root: output.RootArgument,
    bind: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to listen. Port 0 takes a free one.")
    ] = DEFAULT_BIND,
    lease: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a checkpoint's files stay open after a read.")
    ] = 30,
    cert: Annotated[Path | None, typer.Option(metavar="FILE", help="A PEM certificate chain, for TLS.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its PEM private key.")] = None,
) -> None:
    """Serve a root read-only as tk://HOST:PORT.

    To listen on any address but loopback, set TENSORKEEP_TOKEN to the same secret here and on the readers.
    """
    if (cert is None) != (key is None):
        raise ValueError("TLS needs both --cert and --key.")
    if not 0 < lease <= 86400:
        raise ValueError(f"--lease is more than 0 seconds and at most a day, not {lease:g}.")
    store = place_at(root).store
    is_empty = not any(store.list())

    from tensorkeep.peers import address, protocol
    from tensorkeep.peers.served import RootServer

    if not (where := address.host_and_port(bind)):
        raise ValueError(f"--bind is HOST:PORT, such as 127.0.0.1:7470 or [::1]:7470, not {bind!r}.")
    tls = (address.pem(key), address.pem(cert)) if key and cert else None
    served = RootServer(store, *where, lease=lease, token=protocol.token_from_environment(), tls=tls)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with closing(served), suppress(KeyboardInterrupt):
        output.say(f"Serving {store.location} at {served.url}")
        sys.stdout.flush()
        if is_empty:
            output.complain(f"warning: There is nothing in {output.plain(store.location)} yet.")
        while True:
            # A signal that lands on one of gRPC's threads does not end a wait of this one.
            time.sleep(0.2)
