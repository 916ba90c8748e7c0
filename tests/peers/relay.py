"""A TCP relay on loopback that counts what a peer sends, and spoils it when told to."""

import socket
import threading
from contextlib import suppress


class Relay:
    """`spoil(sent, data)` gives what to pass on in place of the peer's `data`, or `None` to cut the connection."""

    def __init__(self, url, spoil=lambda sent, data: data):
        self.sent, self._spoil = 0, spoil
        self.connections, self._silent = [], []
        self._peer = "127.0.0.1", int(url.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"tk://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                reader, peer = self._listener.accept()[0], socket.create_connection(self._peer)
                self.connections.append(reader)
                for arguments in ((reader, peer, lambda data: data), (peer, reader, self._count)):
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def forget(self):
        """Drop all that the open connections carry from now on, as a NAT does that has lost its table."""
        self._silent = list(self.connections)

    def _count(self, data):
        self.sent += len(data)
        return self._spoil(self.sent, data)

    def _pump(self, source, target, change):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and (data := change(data)) is not None:
                if source not in self._silent and target not in self._silent:
                    target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        source.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
