"""Messages over a socket pair, between a supervisor and a worker that it started."""

from __future__ import annotations

import pickle
import select
import socket
import struct
import threading
from contextlib import suppress

_LENGTH = struct.Struct("!I")


class Channel:
    """A process that dies halfway through a message cannot block the reader."""

    def __init__(self, end: socket.socket) -> None:
        self.closed = False
        self._socket = end
        self._buffer = bytearray()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, *, droppable: bool = False) -> None:
        """A droppable message is left out when the reader has fallen behind, or is frozen."""
        data = pickle.dumps(message)
        with self._sending, suppress(OSError):
            if not droppable or self._ready(select.POLLOUT, 0):
                self._socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self, *, seconds: float = 0.0) -> list[object]:
        """The whole messages that have come, or that come within that time."""
        timeout = round(seconds * 1000)
        while not self.closed and self._ready(select.POLLIN, timeout):
            try:
                data = self._socket.recv(1 << 16)
            except OSError:
                data = b""
            self._buffer += data
            self.closed, timeout = not data, 0
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(pickle.loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages

    def forget_sender(self) -> None:
        """In a fork: the thread that was sending does not exist here."""
        self._sending = threading.Lock()

    def close(self) -> None:
        self.closed = True
        self._socket.close()

    def _ready(self, event: int, timeout: int) -> bool:
        poll = select.poll()
        poll.register(self._socket, event)
        return bool(poll.poll(timeout))
