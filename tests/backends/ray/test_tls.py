"""With Ray's TLS on, links between nodes use its certificates, or are not made."""

import datetime
import ipaddress
import os
import select
import socket

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from helpers import ROOT, finish, in_thread, start_python

from parallel_device._backends.ray.exchange.wires import handshake
from parallel_device._backends.ray.exchange.wires.tls import Tls, TlsFiles, TlsWire

SECRET = b"a secret"
PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, folder, name):
        self.folder, self.name, self.key = folder, name, ec.generate_private_key(ec.SECP256R1())
        self.path = self._sign(name, self.key, x509.BasicConstraints(ca=True, path_length=None))

    def issue(self, name):
        key, loopback = ec.generate_private_key(ec.SECP256R1()), ipaddress.ip_address("127.0.0.1")
        hosts = x509.SubjectAlternativeName([x509.IPAddress(loopback), x509.DNSName("localhost")])
        form = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        (key_path := self.folder / f"{name}.key").write_bytes(key.private_bytes(PEM, *form))
        return TlsFiles(self._sign(name, key, hosts), str(key_path), self.path)

    def _sign(self, name, key, extension):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={n}") for n in (self.name, name))
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        serial = x509.random_serial_number()
        draft = x509.CertificateBuilder(
            issuer, subject, key.public_key(), serial, now - day, now + day
        )
        signed = draft.add_extension(extension, critical=False).sign(self.key, hashes.SHA256())
        (path := self.folder / f"{name}.crt").write_bytes(signed.public_bytes(PEM))
        return str(path)


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path, "authority")


def test_only_a_peer_with_its_own_trusted_certificate_is_linked(authority, tmp_path, monkeypatch):
    monkeypatch.setattr(handshake, "CONNECT_SECONDS", None)
    ours, theirs = Tls(authority.issue("zero")), Tls(authority.issue("one"))
    foreign = Tls(Authority(tmp_path, "other").issue("foreign")._replace(authority=authority.path))
    relay = Tls(authority.issue("relay"))
    relay.certificate = theirs.certificate  # It passes on a proof that was made for another link.
    listener = handshake.Listener("127.0.0.1")
    listening = in_thread(handshake.connect, 0, SECRET, listener, [1], {}, ours)

    def dial(tls):
        return handshake.connect(1, SECRET, None, [], {0: listener.address}, tls)

    with socket.create_connection(listener.address) as plain:
        assert dial(foreign) == dial(relay) == {}
        with dial(theirs)[0] as dialled, listening.result()[1] as accepted:
            assert accepted.getpeername() == dialled.getsockname()
        listener.close()
        assert plain.recv(1) == b""  # It has not even had its challenge.


def test_no_record_stays_hidden_from_poll(authority):
    tls, listener = Tls(authority.issue("node")), handshake.Listener("127.0.0.1")
    listening = in_thread(handshake.connect, 0, SECRET, listener, [1], {}, tls)
    sender = TlsWire(handshake.connect(1, SECRET, None, [], {0: listener.address}, tls)[0], 1)
    receiver = TlsWire(listening.result()[1], 1)
    listener.close()
    sender.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**15)
    rng = np.random.default_rng(0)
    sent = [rng.bytes(size) for size in [0, 1, 16_352, 16_400, 40_000, sender.capacity, 5] * 3]

    def send():
        for body in sent:
            sender.put(9, 0, body)
        while sender.backlog:
            select.select([], [sender.socket], [], 30)
            sender.push()

    sending, received = in_thread(send), []
    while len(received) < len(sent):
        assert select.select([receiver.socket], [], [], 30)[0]
        while record := receiver.pull():
            received.append(bytes(record[2]))
    sending.result()
    sender.close()
    assert received == sent and receiver.pull() is None and receiver.fault
    receiver.close()


ON_TWO_NODES = """
    import os, select, socket
    import numpy as np, pytest
    from _two_nodes import two_nodes
    import parallel_device as pdev
    from parallel_device import collectives, errors
    from parallel_device._rank.context import current

    MARK = b"nobody else may read this"

    def overhear():
        board, other = current("A test").transport._board, 1 - pdev.rank()
        if pdev.rank():
            collectives.recv(other)
            collectives.send(np.frombuffer(MARK * 100, np.uint8), other)
            return b""
        with board.baton, socket.socket(fileno=os.dup(board.peers[1].wire.socket.fileno())) as raw:
            collectives.send(0, other)
            select.select([raw], [], [], 30)
            heard = raw.recv(10**6, socket.MSG_PEEK)
        assert collectives.recv(other).tobytes() == MARK * 100
        return heard

    def exchange():
        other, x = 1 - pdev.rank(), np.arange(2_000_000.0)
        requests = [collectives.all_reduce(x, wait=False), collectives.recv(other, wait=False)]
        collectives.send(x + pdev.rank(), other)
        assert (requests[0].result() == 2 * x).all() and (requests[1].result() == x + other).all()
        return type(current("A test").transport._board.peers[other].wire).__name__

    def spoil_the_key():
        import ssl

        def refuse(*args, **kwargs):
            raise PermissionError

        ssl.SSLContext.load_cert_chain = refuse  # Ray itself must still be able to read it.

    def cut_short(**fault):
        with pdev.testing.inject(dev, rank=1, at=2, **fault):
            dev.run(exchange)

    names = [f"/job:worker/task:{task}/device:CPU:0" for task in range(2)]
    with two_nodes(), pdev.ParallelDevice(names, backend="ray", timeout=60) as dev:
        heard = dev.unpack(dev.run(overhear))[0].item()
        print(len(heard) > len(MARK), MARK in heard)
        with pytest.raises(errors.CancelledError):
            cut_short(cancel=True)
        with pytest.raises(errors.UnavailableError):
            cut_short(kill=True)
        dev.recover()
        print(dev.run(exchange).item())
        dev.run(spoil_the_key)
        with pytest.raises(errors.CancelledError):
            cut_short(cancel=True)
        print(dev.run(exchange).item())
"""


@pytest.mark.slow
def test_on_a_cluster_no_data_travels_in_the_clear(authority, tmp_path):
    chain, key, trusted = authority.issue("node")
    program = start_python(
        tmp_path,
        ON_TWO_NODES,
        PYTHONPATH=os.pathsep.join([str(ROOT / "scripts" / "demos"), str(ROOT)]),
        RAY_USE_TLS="1",
        RAY_TLS_SERVER_CERT=chain,
        RAY_TLS_SERVER_KEY=key,
        RAY_TLS_CA_CERT=trusted,
    )
    told = [line for line in finish(program).splitlines() if "raylet" not in line]
    assert told == ["True False", "TlsWire", "RemoteWire"]
