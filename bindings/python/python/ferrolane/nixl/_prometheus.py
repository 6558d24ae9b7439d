"""The exporter `prometheus`: one HTTP endpoint for all the agents of a process."""

from __future__ import annotations

import json
import logging
import os
import socket
from bisect import bisect_left
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from itertools import accumulate
from socketserver import ThreadingTCPServer
from threading import RLock, Thread
from weakref import WeakValueDictionary

from ferrolane.nixl._telemetry import EVENTS, switch, whole_number

# For each event whose latest value is shown, the name of that gauge.
_GAUGES = {
    "agent_tx_bytes": "agent_tx_last_bytes",
    "agent_rx_bytes": "agent_rx_last_bytes",
    "agent_memory_registered": "agent_memory_registered_last_bytes",
    "agent_memory_deregistered": "agent_memory_deregistered_last_bytes",
    "agent_xfer_time": "agent_xfer_time",
    "agent_xfer_post_time": "agent_xfer_post_time",
}
_TIMES = ("agent_xfer_time", "agent_xfer_post_time")
_BOUNDS_US = "10,25,50,100,250,500,1e3,2500,5e3,1e4,25e3,5e4,1e5,25e4,5e5,1e6,5e6,1e7"

_lock = RLock()
# A fork in the middle of a scrape would leave the child's lock held.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
# By name, so an agent that replaces another takes over its series.
_agents: WeakValueDictionary[str, Metrics] = WeakValueDictionary()
_addresses_tried: set[tuple[str, int]] = set()


def _bounds() -> list[float]:
    variable = "NIXL_TELEMETRY_HISTOGRAM_BUCKETS_US"
    listed = os.environ.get(variable) or _BOUNDS_US
    try:
        bounds = [float(it) for it in listed.split(",")]
        if bounds[0] > 0 and bounds == sorted(set(bounds)):
            return bounds
    except ValueError:
        pass
    raise ValueError(f"{variable} lists rising numbers above zero, and not {listed!r}")


class Metrics:
    """The sums of an agent's events. They are served for as long as this lives."""

    def __init__(self, name: str) -> None:
        agent, host = (json.dumps(it, ensure_ascii=False) for it in (name, socket.gethostname()))
        self._labels = f"agent_name={agent},hostname={host}"
        self._sums = dict.fromkeys(EVENTS, 0)
        self._latest = dict.fromkeys(EVENTS, 0)
        self._bounds = _bounds()
        self._buckets = {event: [0] * (len(self._bounds) + 1) for event in _TIMES}
        host = "127.0.0.1" if switch("NIXL_TELEMETRY_PROMETHEUS_LOCAL", False) else "0.0.0.0"
        with _lock:
            _serve(host, whole_number("NIXL_TELEMETRY_PROMETHEUS_PORT", 9090))
            _agents[name] = self

    def add(self, event: str, value: int) -> None:
        """Counts an event."""
        with _lock:
            self._sums[event] += value
            self._latest[event] = value
            if event in self._buckets:
                self._buckets[event][bisect_left(self._bounds, value)] += 1

    def samples(self) -> Iterator[tuple[str, str]]:
        """Each line of the text format, after the name and the type of its family."""
        labels = self._labels
        for event, total in self._sums.items():
            name, status = f"{event}_total", ""
            if event.startswith("agent_err_"):
                name, status = "agent_errors_total", f',status="{event.removeprefix("agent_err_")}"'
            yield f"{name} counter", f"{name}{{{labels}{status}}} {total}"
        for event, name in _GAUGES.items():
            yield f"{name} gauge", f"{name}{{{labels}}} {self._latest[event]}"
        limits = [*(f"{bound:.15g}" for bound in self._bounds), "+Inf"]
        for event, counts in self._buckets.items():
            family = f"{event}_us histogram"
            for limit, count in zip(limits, accumulate(counts), strict=True):
                yield family, f'{event}_us_bucket{{{labels},le="{limit}"}} {count}'
            yield family, f"{event}_us_sum{{{labels}}} {self._sums[event]}"
            yield family, f"{event}_us_count{{{labels}}} {sum(counts)}"


def _page() -> bytes:
    families: dict[str, list[str]] = {}
    with _lock:
        for metrics in list(_agents.values()):
            for family, line in metrics.samples():
                families.setdefault(family, [f"# TYPE {family}"]).append(line)
    return "".join(f"{line}\n" for lines in families.values() for line in lines).encode()


class _Scrape(BaseHTTPRequestHandler):
    timeout = 10

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            return self.send_error(404)
        page = _page()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, format: str, *args: object) -> None:
        pass


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        if host == "0.0.0.0" and socket.has_dualstack_ipv6():
            self.address_family, host = socket.AF_INET6, "::"
        super().__init__((host, port), _Scrape)

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        super().server_bind()


def _serve(host: str, port: int) -> None:
    if (host, port) in _addresses_tried:
        return
    _addresses_tried.add((host, port))
    try:
        server = _Server(host, port)
    except (OSError, OverflowError) as error:
        # Every rank of an engine asks for the same port.
        logger = logging.getLogger("ferrolane.nixl")
        return logger.warning("no metrics are served on %s:%d: %s", host, port, error)
    # A forked child has no thread to serve with, and must not keep the port taken.
    for forget in (server.socket.close, _addresses_tried.clear, _agents.clear):
        os.register_at_fork(after_in_child=forget)
    # With no interval to poll at, it sleeps between scrapes.
    Thread(target=server.serve_forever, args=[None], name="nixl-metrics", daemon=True).start()
