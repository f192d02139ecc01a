"""Agents for the `serve` benchmark, all in one event loop.

Each joins and syncs over its own HTTP connections with the real messages, at the cadence of
`client.agent_loop`. Its replicas are entries in a table, not processes, and it keeps nothing on disk. It reports
random use for each GPU and replica, as often as a real agent does.
"""

import asyncio
import os
import random
import re
import time
from collections.abc import Callable

import msgspec

from benchmarks.bench import CheckFailed
from reconciler.model.hardware import GIB, Gpu, Hardware
from reconciler.model.node_reports import NodeReport, ReplicaStatus
from reconciler.model.samples import SAMPLE_SECONDS, GpuSample, NodeSample, ReplicaSample
from reconciler.wire import join, sync
from reconciler.wire.assignment import Assignment
from reconciler.wire.release import installed_version
from reconciler.wire.tokens import Token

GPUS = 8
_RELEASE = installed_version()
_SHORTEST_GAP = 0.05
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
_REPLY = msgspec.json.Decoder(sync.SyncReply)


class Connections:
    """Kept alive, with another opened while one waits. A library's client would take the server's core."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[tuple[float, asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def post(self, path: str, body: bytes, header: str) -> bytes:
        self.close(unused_for=5)  # as httpx does
        if self._idle:
            _, reader, writer = self._idle.pop()
        else:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        head = (
            f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{self._port}\r\nAccept: */*\r\n"
            f"Accept-Encoding: gzip, deflate\r\nConnection: keep-alive\r\nUser-Agent: benchmark\r\n{header}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        try:
            writer.write(head.encode() + body)
            answer = await reader.readuntil(b"\r\n\r\n")
            length = _LENGTH.search(answer)
            body = await reader.readexactly(int(length[1]) if length else 0)
        finally:
            self._idle.append((time.monotonic(), reader, writer))
        if not answer.startswith(b"HTTP/1.1 2"):
            raise CheckFailed(f"{path} was refused: {answer.splitlines()[0]!r} {body!r}")
        return body

    def close(self, unused_for: float = 0) -> None:
        while self._idle and time.monotonic() - self._idle[0][0] >= unused_for:
            self._idle.pop(0)[2].close()


class SyntheticAgent:
    def __init__(self, name: str, port: int, started: Callable[["SyntheticAgent", str, int], None]) -> None:
        """`started` gets the job and the attempt's serial, as the order to start it arrives."""
        self.name = name
        self.syncs = 0
        self.stops = 0  # of replicas that hadn't ended
        self._started = started
        self._connections = Connections(port)
        self._credential = Token.generate()
        gpus = tuple(
            Gpu(f"GPU-{os.urandom(18).hex()}", "NVIDIA A100-SXM4-80GB", 80 * GIB) for _ in range(GPUS)
        )
        self._hardware = Hardware(96_000, 1024 * GIB, gpus, cuda_version="12.8", driver_version="570.86.15")
        self._session = os.urandom(12).hex()
        self._replicas: dict[int, ReplicaStatus] = {}
        self._reply: sync.SyncReply | None = None
        self._followed = Assignment(1, "", 0)
        self._due = asyncio.Event()
        self._random = random.Random(name)
        self._sample_due = time.monotonic() + self._random.uniform(0, SAMPLE_SECONDS)

    async def join(self, token: str) -> None:
        asked = join.JoinRequest(join.VERSION, self.name, self._credential.id, self._credential.digest)
        await self._connections.post(
            join.JOIN_PATH, msgspec.json.encode(asked), f"Authorization: Bearer {token}"
        )

    async def run(self) -> None:
        """One request always waits, and another goes as soon as the agent has news of its own."""
        try:
            async with asyncio.TaskGroup() as requests:
                while True:
                    self._due.clear()
                    self.syncs += 1
                    requests.create_task(self._sync(self._request()))
                    await asyncio.sleep(_SHORTEST_GAP)
                    await self._due.wait()
        finally:
            self._connections.close()

    def finish(self, serial: int) -> bool:
        """False where the replica has been displaced meanwhile."""
        if (status := self._replicas.get(serial)) is None or status.state != "running":
            return False
        self._replicas[serial] = ReplicaStatus(serial, 0, "exited", 0, ended_at=time.time())
        self._due.set()
        return True

    def _request(self) -> sync.SyncRequest:
        followed, config = self._followed, self._followed.config
        report = NodeReport(
            self._hardware,
            serial=config.serial if config else 0,
            carried_labels=config.labels if config else {},
            replicas=tuple(self._replicas.values()),
            agent_version=_RELEASE,
            keeps_time=True,
            enforces=("gpus", "cpu", "memory", "projects"),
            working_folders="move",
            checks=(),
        )
        ticket, seen = (self._reply.ticket, self._reply.tag) if self._reply else ("", "")
        return sync.SyncRequest(
            sync.VERSION,
            self._session,
            self.syncs,
            report,
            ticket,
            seen,
            followed.store,
            followed.generation,
            folders=(),
            takes_streams=True,
            sample=self._new_sample(),
        )

    def _new_sample(self) -> NodeSample | None:
        if (late := time.monotonic() - self._sample_due) < 0:
            return None
        self._sample_due += (late // SAMPLE_SECONDS + 1) * SAMPLE_SECONDS
        gpus = tuple(self._gpu_sample() for _ in range(GPUS))
        replicas = tuple(
            ReplicaSample(
                order.serial,
                order.rank,
                tuple(gpus[index] for index in order.gpus),
                round(self._random.uniform(0, 12), 3),
                self._random.randrange(128 * GIB),
            )
            for order in self._followed.replicas
            if order.serial in self._replicas and self._replicas[order.serial].state == "running"
        )
        return NodeSample(round(time.time() - late % SAMPLE_SECONDS, 3), SAMPLE_SECONDS, gpus, replicas)

    def _gpu_sample(self) -> GpuSample:
        level = round(self._random.random(), 4)
        memory = self._random.randrange(80 * GIB)
        return GpuSample(level, memory, round(60 + 340 * level, 4), round(30 + 45 * level, 1))

    async def _sync(self, request: sync.SyncRequest) -> None:
        header = f"Authorization: Bearer {self._credential.text}"
        reply = _REPLY.decode(
            await self._connections.post(join.SYNC_PATH, msgspec.json.encode(request), header)
        )
        if self._reply is None or reply.sequence >= self._reply.sequence:
            self._reply = reply
            if reply.assignment:
                self._act(reply.assignment)
            if reply.is_news or reply.sequence == self.syncs:
                self._due.set()

    def _act(self, assignment: Assignment) -> None:
        self._followed, before, self._replicas = assignment, self._replicas, {}
        for order in assignment.replicas:
            status = before.get(order.serial)
            if order.stop and (status is None or status.state == "running"):
                self.stops += 1
                status = ReplicaStatus(order.serial, 0, "exited", 143, interrupted=True, ended_at=time.time())
            elif status is None and order.start:
                status = ReplicaStatus(order.serial, 0, "running", master_port=29500)
                self._started(self, order.start.job, order.serial)
            if status:
                self._replicas[order.serial] = status
