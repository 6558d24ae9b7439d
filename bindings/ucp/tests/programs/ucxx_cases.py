"""Tags, streams, active messages and listeners of UCXX. UCXX's own pytest runs this file."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest
import ucxx
from ucxx._lib import libucxx as api
from ucxx._lib.arr import Array

SIZES = (1, 5000, 100_000, 3 << 20)


class Side:
    """A worker with a context of its own. A test drives both sides of a pair."""

    def __init__(self) -> None:
        features = (api.Feature.TAG, api.Feature.STREAM, api.Feature.AM, api.Feature.WAKEUP)
        self.worker = api.UCXWorker(api.UCXContext(feature_flags=features))
        self.ep: Any = None


class Pair:
    def __init__(self, by_listener: bool) -> None:
        self.server, self.client = Side(), Side()
        if by_listener:
            self.listener = api.UCXListener.create(self.server.worker, 0, self.accept)
            self.client.ep = self.dial(self.listener.port)
            self.until(lambda: self.server.ep is not None)
        else:
            for ours, theirs in [(self.server, self.client), (self.client, self.server)]:
                address = theirs.worker.address
                ours.ep = api.UCXEndpoint.create_from_worker_address(ours.worker, address, True)

    def accept(self, request: int) -> None:
        self.server.ep = self.listener.create_endpoint_from_conn_request(request, True)

    def dial(self, port: int) -> Any:
        return api.UCXEndpoint.create(self.client.worker, "127.0.0.1", port, True)

    def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self.server.worker.progress()
            self.client.worker.progress()

    def finish(self, *requests: Any) -> None:
        self.until(lambda: all(it.completed for it in requests))
        for request in requests:
            request.check_error()


@pytest.fixture(params=["listener", "address"])
def pair(request: pytest.FixtureRequest) -> Pair:
    return Pair(request.param == "listener")


@pytest.mark.parametrize("size", SIZES)
def test_tags_match_in_any_order(pair: Pair, size: int) -> None:
    sent, got = [os.urandom(size) for _ in range(4)], [bytearray(size) for _ in range(4)]
    sends = [pair.client.ep.tag_send(Array(it), api.UCXXTag(at)) for at, it in enumerate(sent)]
    receives = [pair.server.ep.tag_recv(Array(got[at]), api.UCXXTag(at)) for at in (2, 0, 3, 1)]
    pair.finish(*sends, *receives)
    assert got == sent


def test_a_probe_finds_a_message_and_a_short_buffer_fails(pair: Pair) -> None:
    tag = api.UCXXTag(7)
    send = pair.client.ep.tag_send(Array(bytes(100)), tag)
    pair.until(lambda: pair.server.worker.tag_probe(tag).matched)
    assert pair.server.worker.tag_probe(tag).length == 100
    with pytest.raises(api.UCXMessageTruncatedError):
        pair.finish(send, pair.server.ep.tag_recv(Array(bytearray(99)), tag))


@pytest.mark.parametrize("size", SIZES)
def test_a_stream_keeps_no_boundaries(pair: Pair, size: int) -> None:
    sent, got = os.urandom(6 * size), [bytearray(3 * size) for _ in range(2)]
    thirds = [Array(sent[at : at + 2 * size]) for at in range(0, len(sent), 2 * size)]
    sends = [pair.server.ep.stream_send(it) for it in thirds]
    pair.finish(*sends, *(pair.client.ep.stream_recv(Array(it)) for it in got))
    assert b"".join(got) == sent


def test_a_close_cancels_receives_and_tells_the_peer() -> None:
    pair, told = Pair(by_listener=True), []
    pair.server.ep.set_close_callback(lambda: told.append(True))
    receive = pair.server.ep.tag_recv(Array(bytearray(1)), api.UCXXTag(0))
    pair.client.ep.close_blocking()
    with pytest.raises(api.UCXError):
        pair.finish(receive)
    assert told == [True] and not pair.server.ep.alive


def test_a_listener_takes_many_clients_and_then_none() -> None:
    pair = Pair(by_listener=True)
    accepted, port = [pair.server.ep], pair.listener.port
    clients = []
    for _ in range(20):
        clients.append(pair.dial(port))
        pair.until(lambda: pair.server.ep is not accepted[-1])
        accepted.append(pair.server.ep)
    for number, (client, server) in enumerate(zip(clients, accepted[1:], strict=True)):
        got = bytearray(1)
        pair.finish(client.stream_send(Array(bytes([number]))), server.stream_recv(Array(got)))
        assert got[0] == number
    with pytest.raises(api.UCXBusyError):
        api.UCXListener.create(pair.server.worker, port, pair.accept)


async def serve() -> None:
    async def echo(ep: Any) -> None:
        for size in SIZES:
            data = np.empty(size, np.uint8)
            await ep.recv(data)
            await ep.send(data)
            await ep.am_send(await ep.am_recv())
            await ep.send_multi(await ep.recv_multi())
        await asyncio.Event().wait()

    listener = ucxx.create_listener(echo)
    print(listener.port, flush=True)
    await asyncio.Event().wait()


@pytest.fixture(params=["thread", "thread-polling", "blocking", "polling"])
def server(request: pytest.FixtureRequest) -> Iterator[tuple[int, int]]:
    """The pid and the port of an echo server. Both sides make progress in this mode."""
    environment = {**os.environ, "UCXPY_PROGRESS_MODE": request.param}
    command = [sys.executable, __file__]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            assert process.stdout
            port = int(process.stdout.readline())
            ucxx.init(progress_mode=request.param)
            yield process.pid, port
        finally:
            process.kill()
    ucxx.reset()


def test_another_process_echoes_until_it_is_killed(server: tuple[int, int]) -> None:
    async def ask(pid: int, port: int) -> None:
        ep = await ucxx.create_endpoint("127.0.0.1", port)
        for size in SIZES:
            data, back = np.random.randint(0, 256, size, np.uint8), np.zeros(size, np.uint8)
            await ep.send(data)
            await ep.recv(back)
            await ep.am_send(data)
            echoes = [back, await ep.am_recv()]
            await ep.send_multi([data, data])
            echoes += await ep.recv_multi()
            assert [bytes(it) for it in echoes] == [bytes(data)] * 4
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(api.UCXError):
            await ep.recv(back)
        await ep.close()

    asyncio.run(ask(*server))


if __name__ == "__main__":
    asyncio.run(serve())
