"""The calls of `ferrolane.nixl` that wait for another process."""

import mmap
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait
from ctypes import CDLL, c_void_p

import numpy as np
import pytest
from nixl_rig import TIMEOUT_S, Server, fetch_keys, noise, outcome, rows_of, stopped
from support import eventually, interrupted

from ferrolane.nixl._errors import nixlError

SIZE = 1 << 20
libc = CDLL(None)


@pytest.fixture
def rig(rig, monkeypatch):
    # So that a peer must take part in each transfer.
    monkeypatch.setenv("FERROLANE_TLS", "tcp")
    return rig


@pytest.fixture
def reader(rig):
    """An agent, a server, an array, and a function that makes a read into the array."""
    agent = rig.agent("a")
    array, address = rig.register(agent, SIZE, 1)
    with Server(rig.package, "b", 1, SIZE) as server:
        agent.add_remote_agent(server.metadata)
        ranges = [(address, SIZE)], [(server.bases[0], SIZE)]
        yield agent, server, array, lambda: rig.ranges(agent, "READ", *ranges, "b")


def test_ctrl_c_ends_connecting_which_can_be_tried_again(rig, reader):
    agent, server, array, read = reader
    with stopped(server):
        for call in (
            lambda: agent.make_connection("b"),
            lambda: agent.send_notif("b", b""),
            lambda: agent.estimate_xfer_cost(read()),
        ):
            with interrupted():
                call()
    rig.run(agent, read())
    assert (array == noise(SIZE, 100)).all()


@pytest.mark.parametrize("is_connected", [False, True])
def test_a_first_use_does_not_wait_for_the_peer(reader, is_connected):
    agent, server, array, read = reader
    if is_connected:
        agent.make_connection("b")
    with stopped(server):
        agent.prep_xfer_dlist("b", [(server.bases[0], SIZE, 0)], "DRAM")
        assert agent.transfer(read(), b"read") == "PROC"
    server.layers_once_told("a", b"read")
    assert (array == noise(SIZE, 100)).all()


def test_a_transfer_that_waits_for_its_keys_can_be_released(rig, reader):
    agent, server, array, read = reader
    with stopped(server):
        handle = read()
        assert agent.transfer(handle, b"never") == "PROC"
        handle.release()
        agent.deregister_memory(agent.get_reg_descs(rows_of([array]), "DRAM"))
    copy, address = rig.register(agent, SIZE, 2)
    rig.run(agent, rig.ranges(agent, "READ", [(address, SIZE)], [(server.bases[0], SIZE)], "b"))
    assert (array == noise(SIZE, 1)).all() and (copy == noise(SIZE, 100)).all()


def test_a_transfer_fails_if_its_keys_never_come(rig, monkeypatch):
    monkeypatch.setenv("FERROLANE_TIMEOUT", "300ms")
    agent = rig.agent("a")
    with Server(rig.package, "b", 1, 8) as server, stopped(server):
        agent.add_remote_agent(server.metadata)
        ranges = [(rig.register(agent, 8, 1)[1], 8)], [(server.bases[0], 8)]
        with pytest.raises(nixlError, match='agent "b"'):
            rig.run(agent, rig.ranges(agent, "READ", *ranges, "b"))


def test_a_long_copy_between_host_buffers_runs_in_the_background(rig, monkeypatch):
    monkeypatch.delenv("FERROLANE_TLS")
    agent, size = rig.agent("a"), 48 * SIZE
    array, address = rig.register(agent, size, 1)
    with Server(rig.package, "b", 1, size) as server:
        agent.add_remote_agent(server.metadata)
        handle = rig.ranges(agent, "READ", [(address, size)], [(server.bases[0], size)], "b")
        rig.run(agent, handle)
        array[:] = 0
        # The pages that a thread faults in show who has copied.
        libc.madvise(c_void_p(address - address % -mmap.PAGESIZE), size - SIZE, mmap.MADV_DONTNEED)
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        agent.transfer(handle)
        while agent.check_xfer_state(handle) == "PROC":
            time.sleep(0.001)
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults < 8
    assert (array == noise(size, 100)).all()


def test_releasing_a_long_copy_of_many_tensors_stops_it(rig, monkeypatch):
    monkeypatch.delenv("FERROLANE_TLS")
    agent, count, size = rig.agent("a"), 1024, SIZE // 4
    arrays, addresses = zip(*(rig.register(agent, size, 1) for _ in range(count)), strict=True)
    with Server(rig.package, "b", count, size) as server:
        agent.add_remote_agent(server.metadata)
        local, remote = ([(it, size) for it in bases] for bases in (addresses, server.bases))

        def is_cut_short():
            arrays[0][:] = arrays[-1][:] = 0
            handle = rig.ranges(agent, "READ", local, remote, "b")
            agent.transfer(handle)
            eventually(arrays[0].any)
            eventually(lambda: outcome(handle.release) == "None")
            return not arrays[-1].any()

        # On a busy machine, a copy may be over before this thread runs again.
        eventually(is_cut_short)


def test_a_long_transfer_ends_after_its_release_was_refused(rig):
    agent, size = rig.agent("a"), 24 * SIZE
    _, address = rig.register(agent, size, 1)
    with Server(rig.package, "b", 1, size) as server:
        agent.add_remote_agent(server.metadata)
        fetch_keys(agent, "b", remote := [(server.bases[0], size)])
        handles = []

        def is_release_refused():
            handles.append(rig.ranges(agent, "READ", [(address, size)], remote, "b"))
            agent.transfer(handles[-1])
            time.sleep(0.02)
            return outcome(handles[-1].release) == "raises nixlRepostActiveError"

        with stopped(server):
            # A thread starts a long transfer, and until then it can still be released.
            eventually(is_release_refused)
        eventually(lambda: outcome(agent.check_xfer_state, handles[-1]) != "'PROC'")


def test_no_byte_lands_after_deregistering_beside_a_post(rig, monkeypatch):
    monkeypatch.delenv("FERROLANE_TLS")
    a, b, count, size = rig.agent("a"), rig.agent("b"), 600, 30_000
    _, theirs = rig.register(b, count * size, 1)
    a.add_remote_agent(b.get_agent_metadata())
    layers = np.zeros((count, size), np.uint8)
    a.register_memory(rows_of(layers[1:]), "DRAM")
    ranges = [[(it + n * size, size) for n in range(count)] for it in (layers.ctypes.data, theirs)]
    with ThreadPoolExecutor(1) as pool:
        for turn in range(20):
            first = a.register_memory(rows_of(layers[:1]), "DRAM")
            handle = rig.ranges(a, "READ", *ranges, "b")
            posting = pool.submit(outcome, a.transfer, handle)
            time.sleep(turn / 20_000)
            a.deregister_memory(first)
            layers[0] = 7
            posting.result(TIMEOUT_S)
            eventually(lambda it=handle: outcome(a.check_xfer_state, it) != "'PROC'")
            assert (layers[0] == 7).all()


def test_ctrl_c_ends_a_call_to_a_silent_listener(rig):
    agent = rig.agent("a")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for call in (
            agent.send_local_metadata,
            agent.invalidate_local_metadata,
            lambda *address: agent.fetch_remote_metadata("b", *address),
        ):
            with interrupted():
                call(*silent.getsockname())


def test_ctrl_c_ends_releasing_and_deregistering(reader):
    agent, server, array, read = reader
    handle = read()
    fetch_keys(agent, "b", [(server.bases[0], SIZE)])
    with stopped(server):
        assert agent.transfer(handle) == "PROC"
        with interrupted():
            handle.release()
        with interrupted():
            agent.deregister_memory(agent.get_reg_descs(rows_of([array]), "DRAM"))
    # The array must outlive the read.
    server.kill()
    handle.release()


@pytest.mark.parametrize("has_keys", [False, True])
@pytest.mark.parametrize("is_removed", [False, True])
def test_deregistering_waits_for_the_agents_own_transfers(reader, is_removed, has_keys):
    agent, server, array, read = reader
    descs = agent.get_reg_descs(rows_of([array]), "DRAM")
    if has_keys:
        fetch_keys(agent, "b", [(server.bases[0], SIZE)])
    with ThreadPoolExecutor(1) as pool:
        with stopped(server):
            assert agent.transfer(read()) == "PROC"
            if is_removed:
                agent.remove_remote_agent("b")
            deregistering = pool.submit(agent.deregister_memory, descs)
            was_early = wait([deregistering], 0.3).done
        deregistering.result(TIMEOUT_S)
    assert not was_early and (array == noise(SIZE, 100)).all()


def test_a_dead_peer_does_not_hold_up_deregistering(reader):
    agent, server, array, read = reader
    handle, descs = read(), agent.get_reg_descs(rows_of([array]), "DRAM")
    with stopped(server):
        assert agent.transfer(handle) == "PROC"
        server.kill()
    agent.deregister_memory(descs)
    with pytest.raises(Exception, match="REMOTE_DISCONNECT"):
        eventually(lambda: agent.check_xfer_state(handle) != "PROC")
