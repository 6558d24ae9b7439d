"""The agent, and the other names that programs import from `nixl._api`."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ferrolane._native.nixl import nixl_prepped_dlist_handle, nixl_xfer_handle
from ferrolane.nixl import _bindings as nixlBind
from ferrolane.nixl._agent import Notifs, Text, nixlAgent
from ferrolane.nixl._backends import refuse_other_plugin
from ferrolane.nixl._config import nixl_agent_config, nixl_thread_sync_t, nixlAgentConfig
from ferrolane.nixl._constants import DEFAULT_COMM_PORT, NIXL_READ, NIXL_SUCCESS, NIXL_WRITE
from ferrolane.nixl._descriptors import (
    MEMORY_NAMES,
    columns_of,
    memory_named,
    nixlRegDList,
    nixlXferDList,
    refuse_device_api,
    strided,
)
from ferrolane.nixl._serial import deserialize
from ferrolane.nixl._telemetry import nixlXferTelemetry
from ferrolane.nixl.logging import get_logger

__all__ = [
    "DEFAULT_COMM_PORT",
    "get_logger",
    "logger",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

nixl_backend_handle = int

logger = logging.getLogger("ferrolane.nixl")
_LOCAL_SIDE = ("NIXL_INIT_AGENT", nixlBind.NIXL_INIT_AGENT)


def _is_write(operation: str) -> bool:
    if operation not in ("READ", "WRITE"):
        raise KeyError(f'an operation is "READ" or "WRITE", and not {operation!r}')
    return operation == "WRITE"


def _listed(kind: type[Any], descs: Any, mem_type: str | None) -> Any:
    try:
        return kind.of(descs, mem_type)
    except TypeError as error:
        logger.error("%s", error)
        return None


class nixl_agent:
    """Registers memory, and moves bytes between it and the memory of other agents.

    It opens a port on each network interface, or on those of `FERROLANE_NET_DEVICES`, for the
    peers that hold its metadata. Any thread may call it. Names and notifications may be given as
    `str` or `bytes`, and a name has at most 1,024 bytes. Ctrl-C ends a call that waits for a peer
    within 50 ms, but not what the call has started.

    Dropping it ends its registrations, which a stopped peer can hold up for 10 s. Its state is in
    `agent`, which SGLang replaces, so it keeps no part of that.
    """

    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        config = nixl_conf or nixl_agent_config()
        for backend in config.backends:
            refuse_other_plugin(backend)
        low_level = nixlAgentConfig(
            useListenThread=config.enable_listen,
            listenPort=config.port,
            captureTelemetry=config.capture_telemetry,
        )
        self.agent = nixlAgent(agent_name, low_level)
        self.name = agent_name
        self.notifs: Notifs = {}
        self.nixl_mems = dict(MEMORY_NAMES)
        self.nixl_ops = {"WRITE": NIXL_WRITE, "READ": NIXL_READ}
        self.plugin_list = self.agent.getAvailPlugins()
        self.plugin_b_options: dict[str, dict[str, str]] = {}
        self.plugin_mem_types: dict[str, list[str]] = {}
        for plugin in self.plugin_list:
            options, types = self.agent.getPluginParams(plugin)
            self.plugin_b_options[plugin], self.plugin_mem_types[plugin] = options, types
        self.backends: dict[str, nixl_backend_handle] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        self.backend_mems: dict[str, list[str]] = {}
        for backend in self.plugin_list if instantiate_all and not nixl_conf else config.backends:
            if backend in self.plugin_list:
                self.create_backend(backend)
            else:
                logger.warning("%r is skipped: the backends are %s", backend, self.plugin_list)

    @property
    def listener_address(self) -> str | None:
        """The `HOST:PORT` of its metadata listener. NIXL has no such property."""
        return self.agent.native.listener_address

    # Backends

    def get_plugin_list(self) -> list[str]:
        """The backends that can be created. Each is a name for Ferrolane."""
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        """The types of memory that a plugin can move."""
        return self.plugin_mem_types.get(backend, [])

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        """A plugin's options. Ours have none, but the `FERROLANE_*` settings."""
        return self.plugin_b_options.get(backend, {})

    def get_backend_mem_types(self, backend: str) -> list[str]:
        """The types of memory that a created backend can move."""
        return self.backend_mems.get(backend, [])

    def get_backend_params(self, backend: str) -> dict[str, str]:
        """The options that a backend was created with."""
        return self.backend_options.get(backend, {})

    def create_backend(self, backend: str, initParams: Mapping[str, str] | None = None) -> None:
        """Creates a backend, once. Its options tune NIXL's, and have no effect here."""
        self.backends[backend] = self.agent.createBackend(backend, initParams or {})
        options, types = self.agent.getBackendParams(self.backends[backend])
        self.backend_options[backend], self.backend_mems[backend] = options, types

    def _handles(self, backends: Sequence[str]) -> list[nixl_backend_handle]:
        for name in backends:
            if name not in self.backends:
                refuse_other_plugin(name)
                raise KeyError(f"{name!r} is not among the agent's backends, {[*self.backends]}")
        return [self.backends[name] for name in backends]

    # Descriptors

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList:
        """Describes ranges to transfer.

        `descs` is a tensor, a list of tensors, a list of `(address, length, device)`, or an
        array of such rows; the last two need a `mem_type`. As in NIXL, anything else logs an
        error and gives `None`.
        """
        listed: nixlXferDList = _listed(nixlXferDList, descs, mem_type)
        return listed

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList:
        """Like `get_xfer_descs`, for ranges to register. A tuple has a label as a fourth field."""
        listed: nixlRegDList = _listed(nixlRegDList, descs, mem_type)
        return listed

    def get_serialized_descs(self, descs: Any) -> bytes:
        """A descriptor list as bytes, to be sent to a peer."""
        return pickle.dumps(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> Any:
        """Reads what `get_serialized_descs` gave. It builds no object of any other class."""
        return deserialize(serialized_descs)

    # Memory

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixlRegDList:
        """Registers what `get_reg_descs` takes, and returns the list to deregister it with.

        The memory must stay allocated until then. Peers learn of it from the next metadata.
        Registrations may overlap, and may end in any order. A list or a handle works for as long as
        each of its descriptors has stayed inside some registration.

        A "FILE" is `(offset, length, descriptor, "")`, where a length of 0 means all of it, however
        it grows. Keep the descriptor open until it is deregistered. With a label such as
        "rw,create:PATH" the file is opened here, and the third field is any number that no other
        file has. The mode is `ro` or `rw`, with any of `create`, `direct`, `sync` and `noatime`.
        Files are the remote side of a transfer, under the agent's own name.
        """
        descs = nixlRegDList.of(reg_list, mem_type)
        self.agent.registry.register(descs, self._handles(backends) if backends else ())
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        """Ends registrations. It waits for the transfers in flight, so the memory can be freed.

        It takes a round trip to each peer that holds a registration's key. If a stopped peer holds
        it up for 10 s, it raises `nixlBackendError`, and the memory is not safe to free.
        """
        descs = nixlRegDList.of(dereg_list, None)
        self.agent.registry.deregister(descs, self._handles(backends) if backends else ())

    def query_memory(
        self, reg_list: Any, backend: str, mem_type: str | None = None
    ) -> list[dict[str, str] | None]:
        """For each label, the "size", "mode" and "mtime" of the file at that path, or `None`."""
        if backend not in self.backends:
            refuse_other_plugin(backend)
            raise ValueError(f"{backend!r} is not among the agent's backends, {[*self.backends]}")
        return self.agent.queryMem(nixlRegDList.of(reg_list, mem_type), self.backends[backend])

    # Metadata

    def get_agent_metadata(self) -> bytes:
        """What a peer needs to reach all that is registered now. It is a secret."""
        return self.agent.getLocalMD()

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        """The metadata of only these registrations. It always says how to connect."""
        return self.agent.getLocalPartialMD(descs, inc_conn_info, self._handles(backends))

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Adds a peer, or more of its memory, and returns its name. The peer is not contacted."""
        return self.agent.loadRemoteMD(metadata)

    def remove_remote_agent(self, agent: Text) -> None:
        """Forgets a peer, and disconnects from it once the transfers in flight have ended."""
        self.agent.invalidateRemoteMD(agent)

    def check_remote_metadata(self, agent: Text, descs: nixlXferDList | None = None) -> bool:
        """Whether we have a peer's metadata, and it covers these ranges."""
        return self.agent.checkRemoteMD(agent, descs) is NIXL_SUCCESS

    def make_connection(self, remote_agent: Text, backends: Sequence[str] = ()) -> None:
        """Connects to a peer now, and not at its first use."""
        self.agent.makeConnection(remote_agent, self._handles(backends))

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        """Gives our metadata to the agent that listens there, which has it when this returns.

        If nobody listens, this and the other calls to a listener only log a warning.
        """
        self.agent.sendLocalMD(ip_addr, port)

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[str] = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        """Like `send_local_metadata`, for only these registrations."""
        handles = self._handles(backends)
        self.agent.sendLocalPartialMD(descs, inc_conn_info, handles, ip_addr, port, label)

    def fetch_remote_metadata(
        self, remote_agent: Text, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        """Adds the agent that listens there, under the name that it gives itself."""
        self.agent.fetchRemoteMD(remote_agent, ip_addr, port, label)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        """Makes the agent that listens there remove us."""
        self.agent.invalidateLocalMD(ip_addr, port)

    # Transfers. Their handles are objects, so these calls go straight to the compiled module.

    def prep_xfer_dlist(
        self,
        agent_name: Text,
        xfer_list: Any,
        mem_type: str | None = None,
        backends: Sequence[str] = (),
    ) -> nixl_prepped_dlist_handle:
        """Resolves a list once, so that transfers can name its descriptors by index.

        `agent_name` is "NIXL_INIT_AGENT" for the local side of transfers, and for their remote
        side the name of a peer, or our own, as for files. `xfer_list` is what `get_xfer_descs`
        takes, or an array of `(address, length, device, stride, count)`, whose rows stand for
        `count` descriptors.
        """
        self._handles(backends)
        if columns_of(xfer_list) != 5:
            rows = nixlXferDList.of(xfer_list, mem_type).native()
        elif mem_type is None:
            raise ValueError('strided descriptors need a mem_type, such as "DRAM" or "VRAM"')
        else:
            rows = strided(memory_named(mem_type), xfer_list)
        return self.agent.native.prepare(None if agent_name in _LOCAL_SIDE else agent_name, rows)

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: Text = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        """Makes a "READ" or a "WRITE" between the descriptors at these indices of two lists.

        Indices are integer arrays, which is the faster, or sequences. The peer gets `notif_msg`,
        unless it is empty, when all the bytes have arrived.
        """
        handle = self.agent.native.select(
            _is_write(operation),
            local_xfer_side,
            local_indices,
            remote_xfer_side,
            remote_indices,
            notif_msg,
        )
        if backends:
            self.agent.backends.choose(handle, self._handles(backends))
        return handle

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Text,
        notif_msg: Text = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        """Like `make_prepped_xfer`, between all the descriptors of two unprepared lists."""
        local = nixlXferDList.of(local_descs, None).native()
        remote = nixlXferDList.of(remote_descs, None).native()
        handle = self.agent.native.pair(
            _is_write(operation), local, remote, remote_agent, notif_msg
        )
        if backends:
            self.agent.backends.choose(handle, self._handles(backends))
        return handle

    def transfer(self, handle: nixl_xfer_handle, notif_msg: Text = b"") -> str:
        """Posts a transfer, and returns what `check_xfer_state` would.

        A `notif_msg` replaces the handle's. GPU work on the memory must have finished. A copy of
        up to 16 MiB between host buffers may be made inside this call.

        A transfer with a notification raises `nixlBackendError` while the peer is too far behind:
        while a `send_notif` is still queued for it, or 16 MiB of notifications of dropped handles.
        """
        return "DONE" if self.agent.native.post(handle, notif_msg) else "PROC"

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        """Returns "PROC" or "DONE". A transfer that failed raises its error, as in NIXL."""
        return "DONE" if self.agent.native.poll(handle) else "PROC"

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        """The times and sizes of a transfer that has been posted."""
        return self.agent.getXferTelemetry(handle)

    def estimate_xfer_cost(self, req_handle: nixl_xfer_handle) -> tuple[int, int, str]:
        """The microseconds that the cost model expects, a margin of 0, and the method's name."""
        duration, margin, _ = self.agent.estimateXferCost(req_handle)
        return duration, margin, "ANALYTICAL_BACKEND"

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        """The backend that a transfer was made for, or else one that reaches its remote side."""
        [name] = self.agent.backends.named([self.agent.queryXferBackend(handle)])
        return name

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        """The same as the handle's `release`.

        A handle from `initialize_xfer` gives back the keys of the registrations that it has moved
        whole, so that their owner can deregister them with no round trip.
        """
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        """The same as the handle's `release`."""
        handle.release()

    # Notifications

    def send_notif(
        self, remote_agent_name: Text, notif_msg: Text, backend: str | None = None
    ) -> None:
        """Sends a notification of any length now, whatever else is in flight.

        Once this returns, it arrives even if the program ends. While the peer has too many unread
        ones this waits, and after 10 s raises `nixlBackendError`. The notification then stays
        queued, and further ones are refused until it has left.
        """
        if backend is not None:
            self._handles([backend])
        self.agent.native.notify(remote_agent_name, notif_msg)

    def get_new_notifs(self, backends: Sequence[str] = ()) -> Notifs:
        """Takes the notifications that have come, in order, by the name of their sender."""
        if backends:
            self._handles(backends)
        return self.agent.receive_into({})

    def update_notifs(self, backends: Sequence[str] = ()) -> Notifs:
        """Adds the notifications that have come to `notifs`, and returns that."""
        if backends:
            self._handles(backends)
        return self.agent.receive_into(self.notifs)

    def check_remote_xfer_done(
        self,
        remote_agent_name: Text,
        lookup_tag: bytes,
        backends: Sequence[str] = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        """Takes a peer's first matching notification out of `notifs`, and says if there was one.

        One matches if it starts with the tag, or without `tag_is_prefix` if it holds it.
        """
        name = remote_agent_name
        sender = name if isinstance(name, str) else name.decode()
        notes = self.update_notifs(backends).get(sender, [])
        for note in notes:
            if note.startswith(lookup_tag) if tag_is_prefix else lookup_tag in note:
                notes.remove(note)
                return True
        return False

    # What NIXL has and we do not

    def prep_mem_view(self, *args: object, **kwargs: object) -> NoReturn:
        """Not supported."""
        refuse_device_api()

    get_remote_descs = release_mem_view = prep_mem_view
