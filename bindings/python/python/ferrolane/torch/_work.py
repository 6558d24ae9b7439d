"""The handles of operations."""

import concurrent.futures
import threading
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor, distributed

from .. import Error, TimeoutError
from ..groups import Transfer
from ._errors import translate


def _seconds(timeout: timedelta | None) -> float | None:
    """To PyTorch, zero is no time-out."""
    return timeout.total_seconds() if timeout else None


def _timed_out(timeout: timedelta | None) -> Exception:
    error: Exception = distributed.DistBackendError(f"the wait has timed out after {timeout}")
    return error


class Work(distributed.Work):
    """An operation that has finished, or has been enqueued on `stream`."""

    def __init__(self, outputs: list[Tensor], stream: "torch.cuda.Stream | None" = None) -> None:
        super().__init__()
        self.outputs, self.stream = outputs, stream
        self._future: torch.Future | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if (
            self.stream
            and (current := torch.cuda.current_stream(self.stream.device)) != self.stream
        ):
            current.wait_stream(self.stream)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return not self.stream or bool(self.stream.query())

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        return self.outputs

    def get_future(self) -> "torch.Future":
        if self._future is None:
            # C++, and so DDP, sees a future's error only if a callback has raised it.
            failure = torch.futures.Future(devices=[self.stream.device] if self.stream else None)
            self._future = failure.then(_raise_value)
            self._when_ended(failure, self._future)
        return self._future

    def _when_ended(self, failure: "torch.Future", future: "torch.Future") -> None:
        """Has one of the two completed."""
        self._complete(failure, future)

    def _complete(self, failure: "torch.Future", future: "torch.Future") -> None:
        if error := self.exception():
            failure.set_result(str(error))
        elif self.stream:
            # Whoever uses the value waits for the stream that is current now.
            with torch.cuda.stream(self.stream):
                future.set_result(self.outputs)
        else:
            future.set_result(self.outputs)


def _raise_value(failure: "torch.Future") -> None:
    raise distributed.DistBackendError(failure.value())


class QueuedWork(Work):
    """A collective that another thread makes."""

    def __init__(self, outputs: list[Tensor], stream: "torch.cuda.Stream | None") -> None:
        super().__init__(outputs, stream)
        # On a GPU it gives the event that follows the collective.
        self.made: concurrent.futures.Future[torch.cuda.Event | None] = concurrent.futures.Future()

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            end = self.made.result(_seconds(timeout))
        except concurrent.futures.TimeoutError:
            raise _timed_out(timeout) from None
        if end and self.stream:
            torch.cuda.current_stream(self.stream.device).wait_event(end)
        return True

    def is_completed(self) -> bool:
        if not self.made.done():
            return False
        end = None if self.exception() else self.made.result()
        return not end or bool(end.query())

    def exception(self) -> BaseException | None:
        return self.made.exception() if self.made.done() else None

    def _when_ended(self, failure: "torch.Future", future: "torch.Future") -> None:
        self.made.add_done_callback(lambda _: self._complete(failure, future))


class TransferWork(Work):
    """A send or a receive. When it has ended, its data is ready for every stream.

    As with NCCL, a wait on a GPU blocks only the current stream, unless it has a time-out.
    """

    def __init__(self, tensors: list[Tensor], transfer: Transfer, ranks: Sequence[int]) -> None:
        super().__init__(tensors)
        self._transfer, self._ranks = transfer, ranks

    def wait(self, timeout: timedelta | None = None) -> bool:
        (tensor,) = self.outputs
        try:
            if tensor.is_cuda and not timeout:
                self._transfer.wait_on(torch.cuda.current_stream(tensor.device))
            else:
                self._transfer.wait(_seconds(timeout))
        except Error as error:
            if isinstance(error, TimeoutError) and not self.is_completed():
                raise _timed_out(timeout) from None
            if failure := self.exception():
                raise failure from error
            if not isinstance(error, TimeoutError):
                raise translate(error, self._ranks) from error
        return True

    def is_completed(self) -> bool:
        return self._transfer.done()

    def exception(self) -> BaseException | None:
        try:
            if self.is_completed():
                self._transfer.wait()
        except Error as error:
            return translate(error, self._ranks)
        return None

    def _source_rank(self) -> int:
        return self._transfer.wait()[0]

    source_rank = _source_rank

    def _when_ended(self, failure: "torch.Future", future: "torch.Future") -> None:
        def watch() -> None:
            try:
                self._transfer.wait()
            except Error as error:
                failure.set_result(str(translate(error, self._ranks)))
            else:
                future.set_result(self.outputs)

        threading.Thread(target=watch, name="ferrolane-transfer", daemon=True).start()


class CombinedWork(Work):
    """The operations of a coalescing block."""

    def __init__(self, parts: list[Work]) -> None:
        super().__init__([tensor for part in parts for tensor in part.outputs])
        self._parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def exception(self) -> BaseException | None:
        return next(filter(None, (part.exception() for part in self._parts)), None)

    def get_future(self) -> "torch.Future":
        raise NotImplementedError("a coalescing block with a device has no future; call wait()")
