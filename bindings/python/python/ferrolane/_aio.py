"""Awaiting requests. It is imported by the first `await`, since asyncio is slow to import."""

import asyncio
import weakref
from collections.abc import Generator
from typing import Any, TypeVar

from ._native import Request
from ._native.aio import Bell

T = TypeVar("T")


class _Watcher:
    """Resolves the futures of one event loop. The loop's reader is what keeps it alive."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = Bell()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.bell.fileno(), self._rung)

    def _rung(self) -> None:
        for token in self.bell.take():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_watchers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_Watcher]]
_watchers = weakref.WeakKeyDictionary()


def _watcher(loop: asyncio.AbstractEventLoop) -> _Watcher:
    known = _watchers.get(loop)
    watcher = known() if known else None
    if watcher is None:
        watcher = _Watcher(loop)
        _watchers[loop] = weakref.ref(watcher)
    return watcher


def result_of(request: Request[T]) -> Generator[Any, None, T]:
    """What `Request.__await__` returns."""
    if request.done():
        return request.wait()
    loop = asyncio.get_running_loop()
    watcher = _watcher(loop)
    while True:
        rung = loop.create_future()
        token = id(rung)
        watcher.futures[token] = rung
        try:
            if watcher.bell.watch(request, token):
                return request.wait()
            yield from rung.__await__()
        except asyncio.CancelledError:
            request._give_up()
            raise
        finally:
            del watcher.futures[token]
