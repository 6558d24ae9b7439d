"""Makes a group's collectives in the order of their calls.

A thread of the group makes the asynchronous ones that would wait for the other ranks. Streams share
the GPU's hardware queues, so ranks that enqueued two groups' collectives in different orders could
wait for each other for good. Those on GPUs therefore keep their order across all groups.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from typing import ClassVar

import torch
from torch import Tensor

from .. import Error
from ..groups import Group
from ._errors import translate
from ._work import QueuedWork, Work

# It takes a group, a tuple's arguments, and the handle of the current stream or `None` on the CPU.
Collective = Callable[..., object]
Calls = Iterable[tuple[object, ...]]

# That of every plain call. The current stream follows it, and nobody asks for its result.
_PLAIN = Work([])


class _Thread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="ferrolane-collectives", daemon=True)
        self.jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.start()

    def run(self) -> None:
        while job := self.jobs.get():
            job()
            del job  # It holds tensors.


class Queue:
    # Each is set when that collective has been made, and its future's callbacks have run.
    _last_on_gpu: ClassVar[threading.Event | None] = None
    _last: threading.Event | None = None
    _lock = threading.Lock()

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._thread: _Thread | None = None
        self._stream: torch.cuda.Stream | None = None
        self.gpu: torch.device | None = None

    def run(
        self,
        group: Group,
        collective: Collective,
        calls: Calls,
        inputs: Sequence[Tensor] = (),
        outputs: Sequence[Tensor] = (),
        is_async: bool = False,
    ) -> Work:
        """Calls the collective with each tuple. It uses these tensors, which are on one device."""
        stream = None
        if (tensors := inputs or outputs) and tensors[0].is_cuda:
            self.gpu = tensors[0].device
            stream = torch.cuda.current_stream(self.gpu)
        may_defer = is_async and not (stream and torch.cuda.is_current_stream_capturing())
        # A future's callback that waited for a collective would wait for its own thread.
        if (may_defer or self._is_busy(stream)) and type(threading.current_thread()) is not _Thread:
            if may_defer:
                call = functools.partial(self._make, group, collective, list(calls))
                return self._submit(group, call, [*inputs, *outputs], list(outputs), stream)
            for earlier in filter(None, (self._last, Queue._last_on_gpu if stream else None)):
                earlier.wait()
        self._make(group, collective, calls, stream)
        return Work(list(outputs), stream) if is_async else _PLAIN

    def _is_busy(self, stream: "torch.cuda.Stream | None") -> bool:
        """Whether a thread has yet to make a collective that one on this stream must follow."""
        if self._last and not self._last.is_set():
            return True
        return bool(stream and Queue._last_on_gpu and not Queue._last_on_gpu.is_set())

    def _make(
        self, group: Group, collective: Collective, calls: Calls, stream: "torch.cuda.Stream | None"
    ) -> None:
        try:
            for arguments in calls:
                collective(group, *arguments, stream.cuda_stream if stream else None)
        except Error as error:
            raise translate(error, self._ranks) from error

    def _submit(
        self,
        group: Group,
        call: Callable[["torch.cuda.Stream | None"], None],
        tensors: list[Tensor],
        outputs: list[Tensor],
        current: "torch.cuda.Stream | None",
    ) -> Work:
        if current and not (self._stream and self._stream.device == current.device):
            self._stream = torch.cuda.Stream(current.device, priority=-1)
        stream, start = (self._stream, current.record_event()) if current else (None, None)
        work, settled = QueuedWork(outputs, stream), threading.Event()

        def make() -> "torch.cuda.Event | None":
            if not stream:
                call(None)
                return None
            with torch.cuda.stream(stream):
                stream.wait_event(start)
                for tensor in tensors:
                    if tensor.is_cuda:
                        tensor.record_stream(stream)
                call(stream)
                return stream.record_event()

        def job(earlier: threading.Event | None) -> None:
            if earlier:
                earlier.wait()
            try:
                end = make()
            except Exception as error:  # noqa: BLE001
                work.made.set_exception(error)
            else:
                work.made.set_result(end)
            settled.set()

        # A thread could not enqueue it while the program keeps the process out of CUDA's driver.
        if stream and not self._is_busy(stream) and group._only_enqueues():
            job(None)
            return work
        with self._lock:
            earlier, self._last = Queue._last_on_gpu if stream else None, settled
            if stream:
                Queue._last_on_gpu = settled
            self._thread = self._thread or _Thread()
            self._thread.jobs.put(functools.partial(job, earlier))
        return work

    def close(self, timeout: float | None = None) -> bool:
        """Waits for the collectives that have been called, and says whether all have been made."""
        thread, self._thread = self._thread, None
        if thread:
            thread.jobs.put(None)
            if thread is not threading.current_thread():
                thread.join(timeout)
        return not (thread and thread.is_alive())
