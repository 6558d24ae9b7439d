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
            future = self.futures.pop(token, None)
            if future is not None:
                future.set_result(None)


class _News(asyncio.Future[None]):
    """Is resolved when a request may have ended."""

    def __init__(self, request: Request[Any]) -> None:
        super().__init__()
        self.request, self.watcher = request, _watcher(self.get_loop())

    def cancel(self, msg: Any = None) -> bool:
        """A task calls this at once, but sees its cancellation only after other code has run."""
        self.watcher.futures.pop(id(self), None)
        self.request._give_up()
        return super().cancel(msg)


_watchers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_Watcher]]
_watchers = weakref.WeakKeyDictionary()


def _watcher(loop: asyncio.AbstractEventLoop) -> _Watcher:
    known = _watchers.get(loop)
    watcher = known() if known else None
    if watcher is None:
        watcher = _Watcher(loop)
        _watchers[loop] = weakref.ref(watcher)
    return watcher


def _news_of(request: Request[Any]) -> _News | None:
    """`None` once it has ended."""
    if request.done():
        return None
    news = _News(request)
    if news.watcher.bell.watch(request, id(news)):
        return None
    news.watcher.futures[id(news)] = news
    return news


def result_of(request: Request[T]) -> Generator[Any, None, T]:
    """What `Request.__await__` returns."""
    while (news := _news_of(request)) is not None:
        try:
            yield from news.__await__()
        except asyncio.CancelledError:
            request._give_up()
            raise
        finally:
            news.watcher.futures.pop(id(news), None)
    return request.wait()


def step(request: Request[Any], _: None) -> Any:
    """What `Request.send` does."""
    news = _news_of(request)
    if news is None:
        raise StopIteration(request.wait())
    return next(news.__await__())
