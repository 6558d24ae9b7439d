#!/usr/bin/env python3
"""Measures `tcp` on several sockets, encrypted and over two links, beside other libraries."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from functools import partial
from pathlib import Path

import measuring
from measuring import MIB, RunError, Settings, Shape, shown, table_row

LONG = Shape("put_bw", 128 * MIB, 2)
LIST = Shape("list_put", 512, 1, 262_144)
SHORT = Shape("tag_lat", 8)
HERE = Path(__file__).parent

# Each library is run with each of its settings, and keeps its best figure.
UCX_TUNINGS = [{}, {"UCX_TCP_TX_SEG_SIZE": "1m", "UCX_TCP_RX_SEG_SIZE": "1m"}]
MOONCAKE_TUNINGS = [
    {"MC_TCP_ENABLE_CONNECTION_POOL": "1"},
    {
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
        "MC_TCP_LANES_PER_PEER": "8",
        "MC_TCP_SLICE_SIZE": str(4 * MIB),
    },
]

# Microseconds for one operation of each shape.
Times = dict[Shape, float]


def gb_s(shape: Shape, time_us: float) -> float:
    """The rate of an operation's payload."""
    return shape.size * shape.blocks / time_us / 1e3


class Loopback:
    """Two processes of this host that are told to use TCP."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.cpus = sorted(os.sched_getaffinity(0))[-2:]

    def ferrolane(self, settings: Settings, only: Sequence[Shape] = ()) -> Times:
        """No thread is bound to a CPU."""
        options = self.options
        times: Times = {}
        settings = {"FERROLANE_TLS": "tcp,cuda_copy", **settings}
        for shape in only or (LONG, LIST, SHORT):
            memory = "host" if shape == SHORT else options.memory
            arguments = ["-m", memory, "--seconds", str(options.seconds)]
            results = measuring.run_ferrolane(options.ferrolane, [shape], arguments, settings)
            times[shape] = results[shape]["mean_us"]
        return times

    def ucx(self, tuning: Settings) -> Times:
        """It has no test of lists, and one thread."""
        times: Times = {}
        settings = {"UCX_TLS": "tcp,cuda_copy", **tuning}
        for counts, memory in (({LONG: 2}, self.options.memory), ({SHORT: 20_000}, "host")):
            times |= measuring.run_ucx(
                self.options.ucx, counts, ["-m", memory], self.cpus, settings
            )
        return times

    def script(self, command: Sequence[str], wheel: Path, settings: Settings) -> Times:
        """Runs a library's own script. Its list is shortened, since it would take seconds."""
        scale = 64
        shapes = [LONG, Shape(LIST.test, LIST.size, 1, LIST.blocks // scale)]
        order = {"memory": self.options.memory, "cpus": self.cpus, "seconds": self.options.seconds}
        order["shapes"] = [astuple(it) for it in shapes]
        command = [*command, json.dumps(order)]
        output = measuring.execute(command, {**settings, "PYTHONPATH": str(wheel)})
        long_us, list_us = json.loads(output.splitlines()[-1])
        return {LONG: long_us, LIST: list_us * scale}

    def nixl(self, tuning: Settings) -> Times:
        """It runs on UCX."""
        settings = {**measuring.PEER_SETTINGS, "UCX_TLS": "tcp,cuda_copy", **tuning}
        return self.script(
            [sys.executable, str(HERE / "nixl_perf.py")], self.options.nixl, settings
        )

    def mooncake(self, tuning: Settings) -> Times:
        """It listens for anybody, so it gets a network namespace."""
        settings = {"MC_FORCE_TCP": "1", "MC_TCP_BIND_ADDRESS": "127.0.0.1", **tuning}
        command = ["unshare", "-Urn", sys.executable, str(HERE / "mooncake_perf.py")]
        return self.script(command, self.options.mooncake, settings)

    def rows(self) -> Iterator[tuple[str, Callable[[Settings], Times], Sequence[Settings]]]:
        """Each row's name, how it is measured, and the settings to try."""
        for encrypt, name in (("auto", "plain"), ("always", "encrypted")):
            settings = {"FERROLANE_ENCRYPT": encrypt}
            yield f"Ferrolane, {name}", self.ferrolane, [settings]
            for changes in self.options.sweep:
                label = ", ".join(f"{key}={value}" for key, value in changes.items())
                changed = {f"FERROLANE_{key.upper()}": value for key, value in changes.items()}
                only_long = partial(self.ferrolane, only=[LONG])
                yield f"Ferrolane, {name}, {label}", only_long, [settings | changed]
        if self.options.ucx:
            yield "UCX", self.ucx, UCX_TUNINGS
        if self.options.nixl:
            yield "NIXL", self.nixl, UCX_TUNINGS
        if self.options.mooncake:
            yield "Mooncake", self.mooncake, MOONCAKE_TUNINGS

    def report(self) -> bool:
        """Prints the table, and says whether every row has a figure."""
        header = [f"{self.options.memory} memory over loopback", f"{LONG}, GB/s", f"{LIST}, GB/s"]
        print(table_row([*header, "the list's share", "`tag_lat`, 8 B, us"]))
        print("|---|--:|--:|--:|--:|")
        is_whole = True
        for name, measure, tunings in self.rows():
            best: Times = {}
            for tuning in tunings:
                try:
                    best |= {it: min(us, best.get(it, us)) for it, us in measure(tuning).items()}
                except RunError as error:
                    print(f"{name} with {tuning}: {str(error)[-1000:]}", file=sys.stderr)
            long, scattered = (gb_s(it, best[it]) if it in best else None for it in (LONG, LIST))
            share = f"{scattered / long:.0%}" if long and scattered else "-"
            cells = [name, shown(long), shown(scattered), share, shown(best.get(SHORT))]
            print(table_row(cells), flush=True)
            is_whole &= bool(best)
        return is_whole


@contextmanager
def running(command: Sequence[str], settings: Settings) -> Iterator[subprocess.Popen[bytes]]:
    """A process that is killed at the end."""
    env = {**os.environ, **settings}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def new_host(prefix: Sequence[str], flags: str) -> Iterator[tuple[int, list[str]]]:
    """A network namespace, as a process in it and the words that run a command there."""
    with running([*prefix, "unshare", flags, "sh", "-c", "echo; exec sleep 600"], {}) as holder:
        if not holder.stdout or not holder.stdout.readline():
            raise RunError("no network namespace can be made")
        yield (
            holder.pid,
            ["nsenter", f"--target={holder.pid}", "-U", "-n", "--preserve-credentials"],
        )


def report_links(binary: Path, rate: str, seconds: float) -> None:
    """Joins two namespaces by two links of this rate, and measures one link and both."""
    with new_host([], "-Urn") as (_, server), new_host(server, "-n") as (pid, client):
        shell = partial(measuring.execute, settings={})
        for link in (0, 1):
            pair = f"ip link add name eth{link} type veth peer name eth{link} netns {pid}"
            shell([*server, *pair.split()])
            for number, host in enumerate((server, client), 1):
                script = f"""ip address add 10.0.{link}.{number}/24 dev eth{link}
                    ip link set dev eth{link} up
                    tc qdisc add dev eth{link} root tbf rate {rate} burst 256k latency 20ms"""
                shell([*host, "sh", "-ec", script])

        def measure(devices: str) -> list[float]:
            settings = {"FERROLANE_TLS": "tcp", "FERROLANE_TOKEN": os.urandom(16).hex()}
            settings["FERROLANE_NET_DEVICES"] = devices
            perf = [str(binary), "perf"]
            tests = ["--json", "-t", "put_bw,get_bw", "-m", "host", "-s", "16M", "-O", "2"]
            tests += ["--connect", "10.0.0.1:7000", "--seconds", str(seconds)]
            with running([*server, *perf, "--listen", "10.0.0.1:7000"], settings):
                for _ in range(100):
                    if ":7000" in shell([*server, "ss", "-ltn"]):
                        break
                    time.sleep(0.05)
                lines = measuring.execute([*client, *perf, *tests], settings).splitlines()
            return [16 * MIB / json.loads(line)["mean_us"] for line in lines]

        one, both = measure("eth0"), measure("eth0,eth1")
    print(table_row([f"Links of {rate}, encrypted", "one, MB/s", "two, MB/s", "ratio"]))
    print("|---|--:|--:|--:|")
    for name, alone, together in zip(("put", "get"), one, both, strict=True):
        print(table_row([name, shown(alone), shown(together), f"{together / alone:.2f}"]))


def named_settings(text: str) -> Settings:
    """Parses `NAME=VALUE,NAME=VALUE`."""
    return dict(item.split("=") for item in text.split(","))


def main() -> None:
    """Runs the part that the arguments name."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ferrolane", type=measuring.binary_file, required=True)
    parser.add_argument("--ucx", type=measuring.ucx_wheel, help="the unpacked libucx-cu13 wheel")
    parser.add_argument("--nixl", type=Path, help="the unpacked nixl-cu13 wheel")
    parser.add_argument("--mooncake", type=Path, help="the unpacked mooncake-transfer-engine wheel")
    parser.add_argument("--memory", choices=["cuda", "host"], default="cuda")
    parser.add_argument(
        "--sweep",
        nargs="*",
        type=named_settings,
        default=[],
        metavar="NAME=VALUE[,...]",
        help="time the long put with each of these too, as in tcp_sockets=12,copy_threads=12",
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="for each figure")
    parser.add_argument("--links", metavar="RATE", help="measure two links instead, as in 1gbit")
    options = parser.parse_args()
    try:
        if options.links:
            report_links(options.ferrolane, options.links, 4 * options.seconds)
        elif not Loopback(options).report():
            sys.exit(1)
    except RunError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
