"""A client in standard-library Python, from PROTOCOL.md. It does not resume after a cut, and has no TLS.

As a program, it takes one task's part in the `bootstrap` example, beside Rust tasks.
"""

import hashlib
import hmac
import os
import secrets
import socket
import struct
import sys
import threading
import time

VERSION = 2
TIMEOUT = struct.pack(">Q", 60_000_000)

# An optional field starts with one of these.
ABSENT = b"\0"
PRESENT = b"\1"

# The tags of messages.
HELLO = b"\x01"
CHALLENGE = b"\x02"
RESPONSE = b"\x03"
WELCOME = b"\x04"
REFUSAL = b"\x05"
JOIN = b"\x10"
SHUTDOWN = b"\x11"
ROUND = b"\x15"
WRITE = b"\x20"
GET = b"\x21"
WAITING = b"\x80"
FAILED = b"\x81"

# The operations of a round.
BARRIER = b"\0"
BROADCAST_FROM_0 = b"\1\0\0\0\0"
ALL_GATHER = b"\4"


def text(value: str) -> bytes:
    return struct.pack(">I", len(value.encode())) + value.encode()


def exactly(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        chunk = connection.recv(min(count - len(data), 65536))
        if not chunk:
            raise ConnectionError("the coordinator closed the connection")
        data += chunk
    return data


def send(connection: socket.socket, fields: bytes, payload: bytes = b"") -> None:
    connection.sendall(struct.pack(">II", 4 + len(fields) + len(payload), len(fields)) + fields + payload)


def receive(connection: socket.socket) -> tuple[bytes, bytes]:
    """Returns the fields and the payload of the next frame."""
    length, fields = struct.unpack(">II", exactly(connection, 8))
    return exactly(connection, fields), exactly(connection, length - 4 - fields)


def failure(error: bytes) -> RuntimeError:
    code, _reason, length = struct.unpack_from(">BBI", error)
    return RuntimeError(f"code {code}: {error[6 : 6 + length].decode()!r}")


class Client:
    """The task JOB:INDEX. Construction returns once every task has joined."""

    def __init__(self, address: str, index: int, token: str, run_id: str = "", job: str = "worker") -> None:
        host, _, port = address.rpartition(":")
        self.address = (host.strip("[]"), int(port))
        self.token = token.strip().encode()
        incarnation = secrets.token_bytes(8)
        task = text(job) + struct.pack(">I", index)
        self.caller = text(run_id) + incarnation + PRESENT + task
        self.resume = ABSENT
        self.attempt = 0
        self.sequence = 0
        self.interval = 2.5

        self.control = self.open(slot=ABSENT)
        threading.Thread(target=self.send_heartbeats, daemon=True).start()
        self.calls = self.open(slot=PRESENT + struct.pack(">I", 0))
        self.call(JOIN + text(socket.gethostname()) + struct.pack(">I", os.getpid()) + ABSENT + TIMEOUT)

    def open(self, slot: bytes) -> socket.socket:
        connection = socket.create_connection(self.address, timeout=10)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.attempt += 1
        hello = HELLO + b"COORD" + struct.pack(">HH", VERSION, VERSION) + secrets.token_bytes(16)
        hello += self.caller + slot + struct.pack(">Q", self.attempt) + self.resume
        params = self.shake_hands(connection, hello)
        _version, coordinator, session_id, heartbeat_timeout = struct.unpack_from(">HQQQ", params)
        self.resume = PRESENT + struct.pack(">QQ", coordinator, session_id)
        self.interval = min(heartbeat_timeout / 1e6 / 4, 60)
        connection.settimeout(4 * self.interval)
        return connection

    def shake_hands(self, connection: socket.socket, hello: bytes) -> bytes:
        """Returns the fields of the Welcome that follow its proof."""
        send(connection, hello)
        reply, _ = receive(connection)
        expected_proof = b""
        if reply.startswith(CHALLENGE):
            signed = reply[1:] + hello
            send(connection, RESPONSE + hmac.digest(self.token, b"\1" + signed, hashlib.sha256))
            expected_proof = hmac.digest(self.token, b"\2" + signed, hashlib.sha256)
            reply, _ = receive(connection)
        if reply.startswith(REFUSAL):
            raise failure(reply[1:])
        if not hmac.compare_digest(reply[:34], WELCOME + PRESENT + expected_proof):
            raise RuntimeError("the coordinator did not prove the token")
        return reply[34:]

    def send_heartbeats(self) -> None:
        """Any failure also ends the call in flight, so this leaves the reporting to that."""
        probe = 0
        proposal = ABSENT
        next_heartbeat = 0.0
        try:
            while True:
                if time.monotonic() >= next_heartbeat:
                    # No cancels, acks or sections, and no report or goodbye.
                    send(self.control, struct.pack(">QIII", probe, 0, 0, 0) + proposal + ABSENT + ABSENT)
                    next_heartbeat = time.monotonic() + self.interval
                response = self.read_response(next_heartbeat)
                if response is None:
                    continue
                new_probe, notices, settled = struct.unpack_from(">QQQ", response)
                new_proposal = PRESENT + struct.pack(">QQ", notices, 0) if notices > settled else ABSENT
                if new_probe > probe or new_proposal != proposal:
                    probe = max(probe, new_probe)
                    proposal = new_proposal
                    next_heartbeat = 0.0
        except OSError:
            return

    def read_response(self, deadline: float) -> bytes | None:
        """Returns the next HeartbeatResponse, or None if none begins before the deadline."""
        self.control.settimeout(max(deadline - time.monotonic(), 0.001))
        try:
            self.control.recv(1, socket.MSG_PEEK)
        except TimeoutError:
            return None
        self.control.settimeout(self.interval)
        fields, _ = receive(self.control)
        return fields

    def call(self, request: bytes, payload: bytes = b"") -> tuple[bytes, bytes]:
        self.sequence += 1
        send(self.calls, struct.pack(">Q", self.sequence) + request, payload)
        while True:
            fields, value = receive(self.calls)
            if fields.startswith(FAILED):
                raise failure(fields[1:])
            if fields != WAITING:
                return fields, value

    def set(self, key: str, value: bytes) -> None:
        overwrite = b"\0"
        self.call(WRITE + overwrite + text(key), value)

    def get(self, key: str) -> bytes:
        _, value = self.call(GET + text(key) + TIMEOUT)
        return value

    def round(self, name: str, operation: bytes, value: bytes = b"") -> tuple[bytes, bytes]:
        reusable = b"\1"
        everyone = struct.pack(">I", 0)
        return self.call(ROUND + reusable + text(name) + everyone + operation + TIMEOUT, value)

    def all_gather(self, name: str, value: bytes) -> list[bytes]:
        fields, payload = self.round(name, ALL_GATHER, value)
        parts = []
        for (length,) in struct.iter_unpack(">I", fields[5:]):
            parts.append(payload[:length])
            payload = payload[length:]
        return parts

    def shutdown(self) -> None:
        self.call(SHUTDOWN)


def main() -> None:
    rank = int(os.environ["COORDINATOR_TASK"].rpartition(":")[2])
    if rank == 0:
        sys.exit("rank 0 starts the ring, and must be a Rust task")
    with open(os.environ["COORDINATOR_TOKEN_FILE"]) as file:
        client = Client(os.environ["COORDINATOR_ADDRESS"], rank, file.read().strip())
    client.set("greeting", b"hello from Python")
    # Longer than the heartbeat timeout, to show that the heartbeats count.
    time.sleep(5 * client.interval)
    print(client.get("greeting").decode())

    _, job_id = client.round("id", BROADCAST_FROM_0)
    listener = socket.create_server(("127.0.0.1", 0))
    addresses = client.all_gather("addresses", f"127.0.0.1:{listener.getsockname()[1]}".encode())
    host, _, port = addresses[(rank + 1) % len(addresses)].decode().rpartition(":")
    following = socket.create_connection((host, int(port)), timeout=60)
    client.round("connected", BARRIER)
    preceding, _ = listener.accept()
    hops = int.from_bytes(exactly(preceding, 8), "big")
    following.sendall((hops + 1).to_bytes(8, "big"))
    print(f"rank {rank} of {len(addresses)}: id [{job_id[:4].hex(' ').replace(' ', ', ')}], {hops} hops")
    client.shutdown()


if __name__ == "__main__":
    main()
