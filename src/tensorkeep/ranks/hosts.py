"""This machine's place in the network."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path


def is_loopback(host: str) -> bool:
    """By the spelling alone: what another name resolves to can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def network() -> str:
    """Equal for processes that share a loopback interface."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return socket.gethostname()


def route(host: str) -> str | None:
    """This machine's address on the way to `host`, if there is a way."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            # Connecting a datagram socket sends nothing.
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    return None
