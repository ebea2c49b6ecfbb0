"""A TCP proxy on loopback that loses the answers to commits, or holds traffic back."""

import re
import socket
import threading
import time
from contextlib import contextmanager, suppress

from sqlalchemy import make_url

# Counting the AUTOCOMMITs of each new connection would doom every one of them.
_COMMIT = re.compile(rb"(?<!AUTO)COMMIT(?!TED)")


class Proxy:
    def __init__(self, url):
        self._target = make_url(url)
        self._listener = socket.create_server(("127.0.0.1", 0))
        own = self._target.set(port=self._listener.getsockname()[1])
        if own.get_backend_name() == "mysql":  # TLS would hide the commits from us.
            own = own.update_query_dict({"ssl_disabled": "true"})
        self.url = own.render_as_string(hide_password=False)
        self.lose_every = 0
        """The answer to every nth commit is lost, with its connection."""
        self.lost = 0
        self.delay_seconds = 0.0
        self._flowing = threading.Event()
        self._flowing.set()
        self._commits = 0
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def silenced(self):
        self._flowing.clear()
        yield
        self._flowing.set()

    def close(self):
        self._flowing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._target.port))
                doomed = threading.Event()
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pump, args=(*ends, doomed), daemon=True).start()

    def _pump(self, source, sink, from_client, doomed):
        with suppress(OSError), source:
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._flowing.wait()
                if doomed.is_set() and not from_client:
                    self.lost += 1
                    break
                if from_client and self.lose_every and _COMMIT.search(data):
                    self._commits += 1
                    if self._commits % self.lose_every == 0:
                        doomed.set()
                time.sleep(self.delay_seconds)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
