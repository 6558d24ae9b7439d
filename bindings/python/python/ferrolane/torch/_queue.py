"""Makes a group's collectives in the order of their calls.

A collective waits until all ranks have called it, so a thread of the group makes the asynchronous
ones. Streams share the GPU's hardware queues, so ranks that enqueued two groups' collectives in
different orders could wait for each other for good. Those on GPUs therefore keep their order across
all groups.
"""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import ClassVar

import torch
from torch import Tensor

from .. import Error
from ._errors import translate
from ._work import QueuedWork, Work

# It takes the handle of the current stream, or `None` on the CPU.
Call = Callable[[int | None], object]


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

    def run(self, call: Call, inputs: list[Tensor], outputs: list[Tensor], is_async: bool) -> Work:
        """The call uses these tensors, which are on one device."""
        stream = None
        if (tensors := inputs or outputs) and tensors[0].is_cuda:
            self.gpu = tensors[0].device
            stream = torch.cuda.current_stream(self.gpu)
        # A future's callback that waited for a collective would wait for its own thread.
        if type(threading.current_thread()) is not _Thread:
            if is_async and not (stream and torch.cuda.is_current_stream_capturing()):
                return self._submit(call, inputs + outputs, outputs, stream)
            if self._last:
                self._last.wait()
            if stream and Queue._last_on_gpu:
                Queue._last_on_gpu.wait()
        self._make(call, stream)
        return Work(outputs, stream)

    def _make(self, call: Call, stream: "torch.cuda.Stream | None") -> None:
        try:
            call(stream.cuda_stream if stream else None)
        except Error as error:
            raise translate(error, self._ranks) from error

    def _submit(
        self,
        call: Call,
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
                self._make(call, None)
                return None
            with torch.cuda.stream(stream):
                stream.wait_event(start)
                for tensor in tensors:
                    if tensor.is_cuda:
                        tensor.record_stream(stream)
                self._make(call, stream)
                return stream.record_event()

        def job() -> None:
            if earlier:
                earlier.wait()
            try:
                end = make()
            except Exception as error:  # noqa: BLE001
                work.made.set_exception(error)
            else:
                work.made.set_result(end)
            settled.set()

        with self._lock:
            earlier, self._last = Queue._last_on_gpu if stream else None, settled
            if stream:
                Queue._last_on_gpu = settled
            self._thread = self._thread or _Thread()
            self._thread.jobs.put(job)
        return work

    def close(self, timeout: float | None = None) -> bool:
        """Waits for the collectives that have been called, and says whether all have been made."""
        thread, self._thread = self._thread, None
        if thread:
            thread.jobs.put(None)
            if thread is not threading.current_thread():
                thread.join(timeout)
        return not (thread and thread.is_alive())
