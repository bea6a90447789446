"""Wires between nodes on a cluster that has Ray's TLS on: mutual TLS, with Ray's certificates."""

from __future__ import annotations

import os
import re
import socket
import ssl
from pathlib import Path
from typing import NamedTuple

from parallel_device._backends.ray.exchange.wires.tcp import TcpWire

_VARIABLES = "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT"
_CERTIFICATE = re.compile("-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
_WOULD_BLOCK = ssl.SSLWantReadError, ssl.SSLWantWriteError


class TlsFiles(NamedTuple):
    chain: str
    key: str
    authority: str


def rays_tls_files() -> TlsFiles | None:
    """Find Ray's TLS files, if it is on. Ask before a step can change folder or environment."""
    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return None
    return TlsFiles(*(os.path.abspath(os.environ.get(name, "")) for name in _VARIABLES))


class Tls:
    """One worker's credentials. Making them raises `OSError` if the files cannot be used.

    Host names are not checked. The handshake does better: each end vouches for its very
    certificate, in its proof of the secret.
    """

    def __init__(self, files: TlsFiles) -> None:
        self._server = _context(ssl.PROTOCOL_TLS_SERVER, files)
        self._server.num_tickets = 0  # No session is ever resumed.
        self._client = _context(ssl.PROTOCOL_TLS_CLIENT, files)
        if (first := _CERTIFICATE.search(Path(files.chain).read_text("latin-1"))) is None:
            raise OSError(f"{files.chain} holds no certificate.")
        self.certificate = ssl.PEM_cert_to_DER_cert(first[0])

    def wrap(self, connection: socket.socket, is_server: bool) -> ssl.SSLSocket:
        """Return the socket that replaces `connection`. Its handshake is yet to be made."""
        context = self._server if is_server else self._client
        return context.wrap_socket(connection, is_server, do_handshake_on_connect=False)


def _context(protocol: ssl._SSLMethod, files: TlsFiles) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3  # In it, a read never waits for a write.
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(files.authority)
    context.load_cert_chain(files.chain, files.key, password="")  # Or OpenSSL might prompt for one.
    return context


class TlsWire(TcpWire):
    """A TCP wire inside TLS.

    OpenSSL moves one small record at a time, and `poll` cannot see what it has kept of one. So each
    call goes on until it is done or the socket itself would block, which `poll` does see.
    """

    def _receive(self, room: memoryview, needed: int) -> None:
        start = self._end
        try:
            while self._end - start < needed and not self.fault:
                super()._receive(room[self._end - start :], needed)
        except _WOULD_BLOCK:
            return

    def _send(self, unsent: list[memoryview]) -> None:
        if len(unsent) > 1:  # Or each would be a record, and a packet.
            unsent[:] = [memoryview(b"".join(unsent))]
        try:
            while unsent[0]:
                # After a call that would block, OpenSSL expects the same bytes again.
                unsent[0] = unsent[0][self.socket.send(unsent[0]) :]
        except _WOULD_BLOCK:
            return
        unsent.clear()
