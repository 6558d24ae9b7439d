"""The agent, and the other names that programs import from `nixl._api`."""

from __future__ import annotations

import logging
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ferrolane._native.nixl import Agent, nixl_prepped_dlist_handle, nixl_xfer_handle
from ferrolane.nixl import _bindings as nixlBind
from ferrolane.nixl._bindings import DEFAULT_COMM_PORT, nixlXferTelemetry
from ferrolane.nixl._config import (
    BACKEND,
    nixl_agent_config,
    nixl_thread_sync_t,
    require_our_backend,
)
from ferrolane.nixl._descriptors import (
    MEMORY_NAMES,
    columns_of,
    is_vram,
    memory_named,
    nixlRegDList,
    nixlXferDList,
    words_of_table,
)
from ferrolane.nixl._errors import (
    nixlInvalidParamError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotSupportedError,
)
from ferrolane.nixl._serial import deserialize

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

nixl_backend_handle = int
Text = str | bytes

_logger = logging.getLogger("ferrolane.nixl")
_LOCAL_SIDE = ("NIXL_INIT_AGENT", nixlBind.NIXL_INIT_AGENT)
_YES = ("y", "yes", "on", "true", "1")


def _is_write(operation: str) -> bool:
    if operation not in ("READ", "WRITE"):
        raise KeyError(f'an operation is "READ" or "WRITE", and not {operation!r}')
    return operation == "WRITE"


def _listener_at(ip_addr: str, port: int) -> str:
    host = ip_addr.strip().strip("[]")
    if not host:
        raise nixlNotSupportedError("a metadata server (etcd) is not supported; give an ip_addr")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listed(kind: type[Any], descs: Any, mem_type: str | None) -> Any:
    try:
        return kind.of(descs, mem_type)
    except TypeError as error:
        _logger.error("%s", error)
        return None


class nixl_agent:
    """Registers memory, and moves bytes between it and the memory of other agents.

    It opens a port on each network interface, or on those of `FERROLANE_NET_DEVICES`, for the
    peers that hold its metadata. Any thread may call it. Names and notifications may be given as
    `str` or `bytes`, and a `backends` argument may name only "UCX".
    """

    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        config = nixl_conf or nixl_agent_config()
        if not agent_name:
            raise ValueError("an agent's name cannot be empty")
        require_our_backend(config.backends)
        self.name = agent_name
        self.notifs: dict[str, list[bytes]] = {}
        self.backends: dict[str, nixl_backend_handle] = {}
        self.nixl_mems = dict(MEMORY_NAMES)
        self._params: dict[str, str] = {}
        by_variable = os.environ.get("NIXL_TELEMETRY_ENABLE", "").strip().lower() in _YES
        self._has_telemetry = config.capture_telemetry or by_variable
        self._native = Agent(agent_name, config.port if config.enable_listen else None)
        if config.backends:
            self.create_backend(BACKEND)

    @property
    def listener_address(self) -> str | None:
        """The `HOST:PORT` of its metadata listener. NIXL has no such property."""
        return self._native.listener_address

    # Backends

    def get_plugin_list(self) -> list[str]:
        """The backends that can be created: only "UCX", which stands for Ferrolane."""
        return [BACKEND]

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        """The types of memory that a plugin can move."""
        return ["DRAM_SEG", "VRAM_SEG"] if backend == BACKEND else []

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        """A plugin's options. Ours has none, but the `FERROLANE_*` settings."""
        return {}

    def get_backend_mem_types(self, backend: str) -> list[str]:
        """The types of memory that a created backend can move."""
        return self.get_plugin_mem_types(backend) if backend in self.backends else []

    def get_backend_params(self, backend: str) -> dict[str, str]:
        """The options that a backend was created with."""
        return dict(self._params) if backend in self.backends else {}

    def create_backend(self, backend: str, initParams: Mapping[str, str] | None = None) -> None:
        """Creates "UCX", once. Its options tune UCX, and have no effect here."""
        require_our_backend([backend])
        if self.backends:
            raise nixlInvalidParamError(f"the backend {backend!r} has been created already")
        self.backends[backend] = id(self._native)
        self._params = dict(initParams or {})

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
        """
        require_our_backend(backends)
        if not self.backends:
            raise nixlNotFoundError("the agent has no backend yet; call create_backend")
        descs = nixlRegDList.of(reg_list, mem_type)
        self._native.register(descs.native())
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        """Ends registrations. It waits for the transfers in flight, so the memory can be freed."""
        require_our_backend(backends)
        self._native.deregister(nixlRegDList.of(dereg_list, None).native())

    # Metadata

    def get_agent_metadata(self) -> bytes:
        """What a peer needs to reach all that is registered now. It is a secret."""
        if not self.backends:
            raise nixlInvalidParamError("the agent has no backend yet; call create_backend")
        return self._native.metadata(None)

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        """The metadata of only these registrations. It always says how to connect."""
        require_our_backend(backends)
        return self._native.metadata(nixlRegDList.of(descs, None).native())

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Adds a peer, or more of its memory, and returns its name. The peer is not contacted."""
        return self._native.add_peer(metadata)

    def remove_remote_agent(self, agent: Text) -> None:
        """Forgets a peer, and disconnects from it once the transfers in flight have ended."""
        self._native.remove_peer(agent)

    def check_remote_metadata(self, agent: Text, descs: nixlXferDList | None = None) -> bool:
        """Whether we have a peer's metadata, and it covers these ranges."""
        wanted = None if descs is None else nixlXferDList.of(descs, None).native()
        return self._native.knows(agent, wanted)

    def make_connection(self, remote_agent: Text, backends: Sequence[str] = ()) -> None:
        """Connects to a peer now, and not at its first use."""
        require_our_backend(backends)
        self._native.connect(remote_agent)

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        """Gives our metadata to the agent that listens there, which has it when this returns.

        If nobody listens, this and the other calls to a listener only log a warning.
        """
        self._native.publish(_listener_at(ip_addr, port), self.get_agent_metadata())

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
        metadata = self.get_partial_agent_metadata(descs, inc_conn_info, backends)
        self._native.publish(_listener_at(ip_addr, port), metadata)

    def fetch_remote_metadata(
        self, remote_agent: Text, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        """Adds the agent that listens there, under the name that it gives itself."""
        metadata = self._native.fetch(_listener_at(ip_addr, port))
        if metadata is not None:
            self.add_remote_agent(metadata)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        """Makes the agent that listens there remove us."""
        self._native.invalidate(_listener_at(ip_addr, port))

    # Transfers

    def prep_xfer_dlist(
        self,
        agent_name: Text,
        xfer_list: Any,
        mem_type: str | None = None,
        backends: Sequence[str] = (),
    ) -> nixl_prepped_dlist_handle:
        """Resolves a list once, so that transfers can name its descriptors by index.

        `agent_name` is "NIXL_INIT_AGENT" for the local side of transfers, and for their remote
        side the name of a peer or our own. `xfer_list` is what `get_xfer_descs` takes, or an array
        of `(address, length, device, stride, count)`, whose rows stand for `count` descriptors.
        """
        require_our_backend(backends)
        if columns_of(xfer_list) != 5:
            rows = nixlXferDList.of(xfer_list, mem_type).native()
        elif mem_type is None:
            raise ValueError('strided descriptors need a mem_type, such as "DRAM" or "VRAM"')
        else:
            rows = is_vram(memory_named(mem_type)), True, words_of_table(xfer_list)
        return self._native.prepare(None if agent_name in _LOCAL_SIDE else agent_name, rows)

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
        if backends:
            require_our_backend(backends)
        return self._native.select(
            _is_write(operation),
            local_xfer_side,
            local_indices,
            remote_xfer_side,
            remote_indices,
            notif_msg,
        )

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
        require_our_backend(backends)
        local = nixlXferDList.of(local_descs, None).native()
        remote = nixlXferDList.of(remote_descs, None).native()
        return self._native.pair(_is_write(operation), local, remote, remote_agent, notif_msg)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: Text = b"") -> str:
        """Posts a transfer, and returns what `check_xfer_state` would.

        A `notif_msg` replaces the handle's. GPU work on the memory must have finished.
        """
        return "DONE" if self._native.post(handle, notif_msg) else "PROC"

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        """Returns "PROC" or "DONE". A transfer that failed raises its error, as in NIXL."""
        return "DONE" if self._native.poll(handle) else "PROC"

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        """The times and sizes of a transfer that has been posted."""
        if not self._has_telemetry:
            raise nixlNoTelemetryError("set capture_telemetry in the agent's config")
        return nixlXferTelemetry(*self._native.telemetry(handle))

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        """The backend of a transfer, which is always "UCX"."""
        return BACKEND

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        """The same as the handle's `release`."""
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
        ones this waits, and after 10 s raises `nixlBackendError`.
        """
        if backend is not None:
            require_our_backend([backend])
        self._native.notify(remote_agent_name, notif_msg)

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """Takes the notifications that have come, in order, by the name of their sender."""
        return self._receive_into({}, backends)

    def update_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """Adds the notifications that have come to `notifs`, and returns that."""
        return self._receive_into(self.notifs, backends)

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

    def _receive_into(
        self, notifs: dict[str, list[bytes]], backends: Sequence[str]
    ) -> dict[str, list[bytes]]:
        require_our_backend(backends)
        for sender, note in self._native.notifications():
            notifs.setdefault(sender, []).append(note)
        return notifs

    # What NIXL has and we do not

    def estimate_xfer_cost(self, *args: object, **kwargs: object) -> NoReturn:
        """Not supported."""
        raise nixlNotSupportedError("estimates of a transfer's cost are not supported")

    def query_memory(self, *args: object, **kwargs: object) -> NoReturn:
        """Not supported."""
        raise nixlNotSupportedError("queries of files and objects are not supported")

    def prep_mem_view(self, *args: object, **kwargs: object) -> NoReturn:
        """Not supported."""
        raise nixlNotSupportedError("memory views, for transfers from kernels, are not supported")

    get_remote_descs = release_mem_view = prep_mem_view
