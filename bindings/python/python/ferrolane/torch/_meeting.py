"""Forms a group through PyTorch's store."""

import itertools
import os
import secrets
from datetime import timedelta
from pathlib import Path

from torch.distributed import Store

from .. import Context
from ..groups import Group

# By the interfaces that they listen on. They last as long as the default process group.
contexts: dict[str, Context] = {}


def _network() -> str:
    """It is the same for processes that reach each other with no network interface."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"


def _context(interfaces: str) -> Context:
    if interfaces not in contexts:
        context = Context()
        if not any(it["name"] == "net_devices" and it["value"] for it in context.settings()):
            context = Context(net_devices=interfaces)
        contexts[interfaces] = context
    return contexts[interfaces]


def meet(store: Store, rank: int, size: int, timeout: timedelta) -> Group:
    """Ranks listen outside loopback only if some are on other hosts."""

    def all_gather(name: str, own: bytes) -> list[bytes]:
        keys = [f"{name}/{peer}" for peer in range(size)]
        store.set(keys[rank], own)
        store.wait(keys, timeout)
        return list(store.multi_get(keys))

    # The store may outlive the group, and serve another of the same name. So the first keys are
    # removed, and the later ones have new names.
    hellos = all_gather("hello", f"{_network()} {secrets.token_hex(8)}".encode())
    networks, names = zip(*(hello.decode().split() for hello in hellos), strict=True)
    steps = itertools.count()

    def next_step(own: bytes) -> list[bytes]:
        step = next(steps)
        parts = all_gather(f"{names[0]}/{step}", own)
        if step == 0:
            store.delete_key(f"hello/{rank}")
        return parts

    group = Group.with_all_gather(next_step, _context("all" if len(set(networks)) > 1 else "lo"))
    # Rank 0 may host the store, and must not end while another still reads it.
    group.set_timeout(timeout.total_seconds())
    group.barrier()
    return group
