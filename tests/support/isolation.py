"""A network namespace for an agent, from which only the server can be reached, and into which nothing can."""

import ctypes
import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.support.cli import need

_CLONE_NEWNET = 0x40000000


class IsolatedNetwork:
    """It has only its own loopback, where the server's port leads to the server. This machine's is left alone."""

    def __init__(self, port):
        self._port = port
        self._connections = set()
        with ThreadPoolExecutor(1) as thread:  # a namespace is a thread's, and this thread ends here
            made = thread.submit(self._make).result()
        need("root", made, "a network namespace needs root")
        self.prefix = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{self._namespace}"]
        threading.Thread(target=self._accept, daemon=True).start()

    def _make(self):
        if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
            return False
        self._namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        self._listener = socket.create_server(("127.0.0.1", self._port))
        return True

    def close(self):
        for each in (self._listener, *list(self._connections)):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        os.close(self._namespace)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(self._listener.accept()[0],), daemon=True).start()

    def _carry(self, inside):
        with inside, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as outside:
            for each in (inside, outside):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._connections.add(inside)
            back = threading.Thread(target=_copy, args=(outside, inside), daemon=True)
            back.start()
            _copy(inside, outside)
            back.join()
        self._connections.discard(inside)


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 18):
            target.sendall(data)
    for each in (source, target):
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
