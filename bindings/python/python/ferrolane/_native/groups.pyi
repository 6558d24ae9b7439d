from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NoReturn, TypeAlias, TypedDict, TypeVar, final, type_check_only

from .._types import Array, Explanation, Indices, MemoryType, Stream
from . import Context

__all__ = [
    "Grid",
    "Group",
    "Pencil",
    "Timed",
    "Transfer",
    "all_to_all_workspace_nbytes",
    "local_rank",
]

_Triple: TypeAlias = tuple[int, int, int]
_Array = TypeVar("_Array")
_Op: TypeAlias = Literal["sum", "product", "min", "max", "average", "and", "or", "xor"]

@type_check_only
class Route(TypedDict):
    rank: int
    bytes: int
    way: Literal["direct", "workspace", "messages"]
    reason: str | None

def local_rank() -> int: ...
def all_to_all_workspace_nbytes(counts: Sequence[int], itemsize: int = 1) -> int: ...

@final
class Group:
    def __new__(cls, context: Context | None = None) -> Group: ...
    @staticmethod
    def at_root(rank: int, size: int, root: str, context: Context | None = None) -> Group: ...
    @staticmethod
    def with_all_gather(
        all_gather: Callable[[bytes], Iterable[bytes]], context: Context | None = None
    ) -> Group: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def context(self) -> Context: ...
    def set_timeout(self, timeout: float) -> None: ...
    def split(self, color: int | None, key: int | None = None) -> Group | None: ...
    def barrier(self) -> None: ...
    def all_reduce(
        self,
        array: Array,
        op: _Op | None = None,
        *,
        output: Array | None = None,
        dtype: str | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def reduce(
        self,
        array: Array,
        root: int,
        op: _Op | None = None,
        *,
        output: Array | None = None,
        dtype: str | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def reduce_scatter(
        self,
        input: Array,
        output: Array,
        op: _Op | None = None,
        *,
        dtype: str | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def broadcast(self, array: Array, root: int, *, stream: Stream | None = None) -> None: ...
    def all_gather(self, input: Array, output: Array, *, stream: Stream | None = None) -> None: ...
    def gather(
        self, input: Array, output: Array | None, root: int, *, stream: Stream | None = None
    ) -> None: ...
    def scatter(
        self, input: Array | None, output: Array, root: int, *, stream: Stream | None = None
    ) -> None: ...
    def send(
        self, array: Array, rank: int, tag: int = 0, *, stream: Stream | None = None
    ) -> Transfer: ...
    def recv(
        self, array: Array, rank: int | None = None, tag: int = 0, *, stream: Stream | None = None
    ) -> Transfer: ...
    def all_to_all_v(
        self,
        input: Array,
        send_counts: Indices,
        output: Array,
        receive_counts: Indices,
        *,
        stream: Stream | None = None,
    ) -> None: ...
    def _only_enqueues(self) -> bool: ...
    def _borrow_arrays(self) -> None: ...
    def synchronize(self) -> None: ...
    def refuse(self, cause: str) -> NoReturn: ...
    def abort(self, cause: str) -> None: ...
    def explain(self, rank: int, memory_type: MemoryType = "host") -> Explanation: ...
    def workspace_nbytes(self, memory_type: MemoryType = "host") -> int: ...
    def all_to_all(
        self,
        input: Array,
        send_counts: Indices,
        output: Array,
        receive_counts: Indices,
        *,
        send_offsets: Indices | None = None,
        receive_offsets: Indices | None = None,
        workspace: Array | None = None,
        stream: Stream | None = None,
    ) -> list[Route]: ...
    def grid(
        self,
        size: Sequence[int],
        process_grid: Sequence[int] | Timed | None = None,
        *,
        axis_contiguous: bool | str | None = None,
        memory_order: dict[str, str] | None = None,
        column_major: bool | None = None,
        split_size: Sequence[int] | None = None,
    ) -> Grid: ...

@final
class Transfer:
    def wait(self, timeout: float | None = None) -> tuple[int, int]: ...
    def wait_on(self, stream: Stream) -> None: ...
    def done(self) -> bool: ...

@final
class Timed:
    @staticmethod
    def transposes(dtype: Any, *, memory_type: MemoryType = "host") -> Timed: ...
    @staticmethod
    def halos(
        axis: str, dtype: Any, halo: int | Sequence[int], *, memory_type: MemoryType = "host"
    ) -> Timed: ...

@final
class Grid:
    @property
    def group(self) -> Group: ...
    @property
    def size(self) -> _Triple: ...
    @property
    def process_grid(self) -> tuple[int, int]: ...
    def pencil(
        self,
        axis: str,
        dtype: Any,
        *,
        halo: int | Sequence[int] | None = None,
        padding: int | Sequence[int] | None = None,
        rank: int | None = None,
    ) -> Pencil: ...
    def transpose_workspace_nbytes(self, dtype: Any) -> int: ...
    def transpose(
        self,
        source: Pencil,
        input: Array,
        target: Pencil,
        output: Array,
        *,
        workspace: Array | None = None,
        stream: Stream | None = None,
    ) -> list[Route]: ...
    def update_halos(
        self,
        pencil: Pencil,
        data: Array,
        periodic: bool | Sequence[bool],
        *,
        along: str | None = None,
        workspace: Array | None = None,
        stream: Stream | None = None,
    ) -> list[Route]: ...

@final
class Pencil:
    @property
    def start(self) -> _Triple: ...
    @property
    def shape(self) -> _Triple: ...
    @property
    def stored_shape(self) -> _Triple: ...
    @property
    def slices(self) -> tuple[slice, slice, slice]: ...
    @property
    def memory_order(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def halo_workspace_nbytes(self) -> int: ...
    def view(self, array: _Array, *, halos: bool = False) -> _Array: ...
