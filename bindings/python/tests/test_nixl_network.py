"""The ports of `ferrolane.nixl`. What is outside loopback runs in network namespaces of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from nixl_rig import OWN_NETWORK, Rig, can_make_networks, noise
from support import python

from ferrolane.nixl import _bindings as errors

OURS = "ferrolane.nixl"
SIZE, LAYERS = 1 << 16, 2000


def test_without_a_token_the_listener_stays_on_loopback(monkeypatch, warnings):
    monkeypatch.setenv("FERROLANE_NET_DEVICES", "lo")
    rig = Rig(OURS)
    owner, caller = rig.agent("a", enable_listen_thread=True, listen_port=0), rig.agent("b")
    host, port = owner.listener_address.split(":")
    assert host == "127.0.0.1" and "FERROLANE_TOKEN" in warnings()[0]

    # So much metadata goes by rendezvous.
    for agent in (owner, caller):
        for seed in range(LAYERS):
            rig.register(agent, 8, seed)
    caller.send_local_metadata(f" {host} ", int(port))
    caller.fetch_remote_metadata("a", host, int(port))
    assert owner.check_remote_metadata("b") and caller.check_remote_metadata("a")
    with pytest.raises(errors.nixlNotAllowedError, match="another agent"):
        rig.agent("b").send_local_metadata(host, int(port))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change users")
def test_without_a_token_another_user_gets_no_metadata(monkeypatch):
    source = """
        import os, sys
        from ferrolane.nixl import _bindings, nixl_agent

        agent = nixl_agent("other")
        os.setuid(1002)
        try:
            agent.fetch_remote_metadata("a", "127.0.0.1", int(sys.argv[1]))
        except _bindings.nixlNotAllowedError as error:
            print(error)
    """
    monkeypatch.delenv("FERROLANE_TOKEN", raising=False)
    owner = Rig(OURS).agent("a", enable_listen_thread=True, listen_port=0)
    with python(source, owner.listener_address.split(":")[1]) as other:
        answer = other.stdout.read()
    assert "user 1002" in answer and "FERROLANE_TOKEN" in answer


def first_host(first_ip, second_ip):
    """Makes the second host, and serves it."""
    second = subprocess.Popen(
        ["unshare", "--net", sys.executable, __file__, "second_host", first_ip, second_ip],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    second.stdout.readline()
    set_up("first", first_ip, f"link add first type veth peer name second netns {second.pid}")
    os.environ.update(FERROLANE_TOKEN="right", FERROLANE_PORTS="20000-20009")
    rig = Rig(OURS)
    agent = rig.agent("a", enable_listen_thread=True, listen_port=5555)
    listening = subprocess.check_output(["ss", "-Hltn"], text=True).splitlines()
    ports = {int(line.split()[3].rpartition(":")[2]) for line in listening}
    assert {5555} < ports <= {5555, *range(20000, 20010)}, listening
    array, address = rig.register(agent, SIZE, 1)
    second.communicate(f"{address}\n", timeout=120)
    assert second.returncode == 0
    assert rig.notes(agent, 1) == {"b": [b"written"]} and (array == noise(SIZE, 2)).all()


def second_host(first_ip, second_ip):
    print("it has its namespace", flush=True)
    theirs, rig = int(input()), Rig(OURS)
    set_up("second", second_ip)
    for token in ("", "wrong"):
        os.environ["FERROLANE_TOKEN"] = token
        with pytest.raises(errors.nixlNotAllowedError):
            rig.agent("stranger").fetch_remote_metadata("a", first_ip, 5555)
    os.environ["FERROLANE_TOKEN"] = "right"
    agent = rig.agent("b")
    agent.fetch_remote_metadata("a", first_ip, 5555)
    (copy, here), (_, source) = rig.register(agent, SIZE, 3), rig.register(agent, SIZE, 2)
    rig.run(agent, rig.ranges(agent, "READ", [(here, SIZE)], [(theirs, SIZE)], "a"))
    assert (copy == noise(SIZE, 1)).all()
    rig.run(agent, rig.ranges(agent, "WRITE", [(source, SIZE)], [(theirs, SIZE)], "a", b"written"))


def set_up(device, address, *first):
    subnet = f"{address}/64 nodad" if ":" in address else f"{address}/24"
    commands = [*first, f"address add {subnet} dev {device}", f"link set {device} up"]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@pytest.mark.parametrize("prefix", ["192.0.2.", "2001:db8::"])
def test_agents_reach_each_other_across_a_network_with_only_a_token_set(prefix):
    if not can_make_networks():
        pytest.skip("it needs `ip` and the right to make a network namespace")
    environment = {name: it for name, it in os.environ.items() if not name.startswith("FERROLANE_")}
    command = [*OWN_NETWORK, sys.executable, Path(__file__), "first_host"]
    subprocess.run([*command, f"{prefix}1", f"{prefix}2"], env=environment, check=True, timeout=180)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
