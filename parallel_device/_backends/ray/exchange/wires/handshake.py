"""Making TCP connections among a device's workers, and no one else.

The higher rank dials the lower. The listener sends a nonce; the dialler answers with its rank, its
own nonce and a proof of the secret; then the listener proves it too. Nothing else is read before.

With TLS, all of that happens inside it, and each proof covers its prover's certificate. So it is of
no use to a go-between, not even to one with another certificate from the same authority.
"""

import asyncio
import contextlib
import hmac
import secrets
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Collection, Coroutine, Mapping
from typing import Any

from parallel_device._backends.ray.exchange.wires.tls import Tls

Address = tuple[str, int]

# After this long, the ranks that have not met go through Ray.
CONNECT_SECONDS = 2.5
# The driver may never come back to have the links made.
_LISTEN_SECONDS = 10.0
_MOST_STRANGERS = 256
_NONCE_BYTES, _PROOF_BYTES = 16, 32
_ANSWER = struct.Struct(f"<I{_NONCE_BYTES}s{_PROOF_BYTES}s")


class Listener:
    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.socket = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.socket.setblocking(False)
        self.address: Address = self.socket.getsockname()[:2]
        self.expiry = threading.Timer(_LISTEN_SECONDS, self.socket.close)
        self.expiry.daemon = True
        self.expiry.start()

    def close(self) -> None:
        self.expiry.cancel()
        self.socket.close()


def connect(
    rank: int,
    secret: bytes,
    listener: Listener | None,
    callers: Collection[int],
    addresses: Mapping[int, Address],
    tls: Tls | None = None,
) -> dict[int, socket.socket]:
    """Accept the ranks in `callers` and dial `addresses`. Returns the connections made."""
    loop = asyncio.SelectorEventLoop()
    with contextlib.closing(loop):
        handshake = _Handshake(loop, rank, secret, callers, tls)
        loop.run_until_complete(handshake.connect_all(listener, addresses))
    return handshake.connections


class _Handshake:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        rank: int,
        secret: bytes,
        callers: Collection[int],
        tls: Tls | None,
    ) -> None:
        self.connections: dict[int, socket.socket] = {}
        self._loop, self._rank, self._secret, self._tls = loop, rank, secret, tls
        self._absent = set(callers)
        self._all_came = asyncio.Event()
        self._tasks: list[asyncio.Task[Any]] = []

    async def connect_all(
        self, listener: Listener | None, addresses: Mapping[int, Address]
    ) -> None:
        awaited = [self._start(self._dial(peer, address)) for peer, address in addresses.items()]
        if listener is not None and self._absent:
            listener.expiry.cancel()
            self._start(self._accept(listener.socket))
            awaited.append(self._start(self._all_came.wait()))
        if awaited:
            await asyncio.wait(awaited, timeout=CONNECT_SECONDS)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.append(task := self._loop.create_task(work))
        return task

    async def _accept(self, listening: socket.socket) -> None:
        greetings: list[asyncio.Task[Any]] = []
        while True:
            with contextlib.suppress(ConnectionError):
                connection, _ = await self._loop.sock_accept(listening)
                greetings = [task for task in greetings if not task.done()]
                if len(greetings) >= len(self._absent) + _MOST_STRANGERS:
                    greetings.pop(0).cancel()
                greetings.append(self._start(self._greet(connection)))
            await asyncio.sleep(0)  # Accepting does not yield while more are queued.

    async def _greet(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_proven:
            unless_proven.enter_context(connection)
            connection = await self._secure(connection, unless_proven, is_server=True)
            await self._write(connection, ours := secrets.token_bytes(_NONCE_BYTES))
            peer, theirs, proof = _ANSWER.unpack(await self._read(connection, _ANSWER.size))
            if self._is_proof(proof, peer, connection, ours + theirs) and peer in self._absent:
                await self._write(connection, self._own_proof(peer, ours + theirs))
                self.connections[peer] = connection
                unless_proven.pop_all()
                self._absent.discard(peer)
                if not self._absent:
                    self._all_came.set()

    async def _dial(self, peer: int, address: Address) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_proven:
            family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
            connection = unless_proven.enter_context(socket.socket(family))
            connection.setblocking(False)
            await self._loop.sock_connect(connection, address)
            connection = await self._secure(connection, unless_proven, is_server=False)
            theirs = await self._read(connection, _NONCE_BYTES)
            ours = secrets.token_bytes(_NONCE_BYTES)
            answer = _ANSWER.pack(self._rank, ours, self._own_proof(peer, theirs + ours))
            await self._write(connection, answer)
            proof = await self._read(connection, _PROOF_BYTES)
            if self._is_proof(proof, peer, connection, theirs + ours):
                self.connections[peer] = connection
                unless_proven.pop_all()

    async def _secure(
        self, connection: socket.socket, closing: contextlib.ExitStack, is_server: bool
    ) -> socket.socket:
        if self._tls is None:
            return connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        secured = closing.enter_context(self._tls.wrap(connection, is_server))
        await self._once_ready(secured, secured.do_handshake)
        return secured

    async def _read(self, connection: socket.socket, count: int) -> bytes:
        data = b""
        while missing := count - len(data):
            if not (more := await self._once_ready(connection, connection.recv, missing)):
                raise ConnectionError("It hung up.")
            data += more
        return data

    async def _write(self, connection: socket.socket, data: bytes) -> None:
        while data:
            data = data[await self._once_ready(connection, connection.send, data, writes=True) :]

    async def _once_ready(
        self, connection: socket.socket, call: Callable[..., Any], *args: Any, writes: bool = False
    ) -> Any:
        """Make a call that may not block. The loop's own such methods refuse a TLS socket."""
        loop, descriptor = self._loop, connection.fileno()
        while True:
            try:
                return call(*args)
            except BlockingIOError:
                watch = loop.add_writer if writes else loop.add_reader
            except ssl.SSLWantReadError:
                watch = loop.add_reader
            except ssl.SSLWantWriteError:
                watch = loop.add_writer
            watch(descriptor, (ready := asyncio.Event()).set)
            try:
                await ready.wait()
            finally:
                loop.remove_reader(descriptor)
                loop.remove_writer(descriptor)

    def _own_proof(self, peer: int, nonces: bytes) -> bytes:
        return self._proof(self._rank, peer, nonces + (self._tls.certificate if self._tls else b""))

    def _is_proof(self, proof: bytes, peer: int, connection: Any, nonces: bytes) -> bool:
        shown = connection.getpeercert(binary_form=True) if self._tls else b""
        return hmac.compare_digest(proof, self._proof(peer, self._rank, nonces + shown))

    def _proof(self, prover: int, other: int, facts: bytes) -> bytes:
        return hmac.digest(self._secret, struct.pack("<2I", prover, other) + facts, "sha256")
