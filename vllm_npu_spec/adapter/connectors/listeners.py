"""Move a library's listening sockets from every interface to one address.

Mooncake's engine binds to the wildcard address, and has no setting for that. So each of its sockets
is replaced by one on the same port, under the same file descriptor.
"""

import ctypes
import os
import platform
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

EPOLL_CTL_ADD = 1
EPOLL_EVENT = "=IQ" if platform.machine() == "x86_64" else "@IQ"  # Linux packs it only there.


@contextmanager
def listening_only_on(host: str) -> Iterator[None]:
    """For the sockets that the body opens."""
    before = _wildcard_listeners()
    yield
    for descriptor, port in _wildcard_listeners() - before:
        _rebind(descriptor, host, port)


def _wildcard_listeners() -> set[tuple[int, int]]:
    return {
        (each.fd, each.laddr.port)
        for each in psutil.Process().net_connections("tcp")
        if each.status == psutil.CONN_LISTEN and each.laddr.ip in ("0.0.0.0", "::")
    }


def _rebind(descriptor: int, host: str, port: int) -> None:
    family, level = socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOL_SOCKET
    watchers = list(_watchers(descriptor))
    with socket.socket(fileno=os.dup(descriptor)) as old:
        old.setsockopt(level, socket.SO_REUSEPORT, 1)  # Both hold the port for a moment.
        options = {"family": family, "backlog": socket.SOMAXCONN, "reuse_port": True}
        with socket.create_server((host, port), **options) as new:  # type: ignore[arg-type]
            new.setsockopt(level, socket.SO_REUSEPORT, 0)
            new.setsockopt(level, socket.SO_RCVTIMEO, old.getsockopt(level, socket.SO_RCVTIMEO, 16))
            os.set_blocking(new.fileno(), os.get_blocking(descriptor))
            os.dup2(new.fileno(), descriptor, inheritable=False)
        old.shutdown(socket.SHUT_RDWR)  # A thread that waits in `accept` would keep it open.
    for epoll, event in watchers:  # Python's own call cannot pass the library's pointer.
        if ctypes.CDLL(None, use_errno=True).epoll_ctl(epoll, EPOLL_CTL_ADD, descriptor, event):
            raise OSError(ctypes.get_errno(), f"Cannot move port {port} to {host}")


def _watchers(descriptor: int) -> Iterator[tuple[int, bytes]]:
    """Each epoll that waits for the socket, and its event. They do not follow a replacement."""
    pattern = rf"^tfd: +{descriptor} events: +(\w+) data: +(\w+)"
    for info in Path("/proc/self/fdinfo").iterdir():
        with suppress(FileNotFoundError):  # It was closed since the listing.
            for events, data in re.findall(pattern, info.read_text(), re.MULTILINE):
                yield int(info.name), struct.pack(EPOLL_EVENT, int(events, 16), int(data, 16))
