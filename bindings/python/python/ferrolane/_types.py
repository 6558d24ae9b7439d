"""Types of arguments and reports. Only type checkers import this: `typing` is slow to load."""

from collections.abc import Iterable
from types import EllipsisType
from typing import Any, Literal, Protocol, SupportsIndex, TypeAlias, TypedDict


class SupportsBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsDLPack(Protocol):
    def __dlpack__(self, /, *args: Any, **kwargs: Any) -> Any: ...


class SupportsCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


class TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class CupyStream(Protocol):
    @property
    def ptr(self) -> int: ...


class SupportsCudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


Stream: TypeAlias = TorchStream | CupyStream | SupportsCudaStream | int
Array: TypeAlias = SupportsBuffer | SupportsDLPack | SupportsCudaArrayInterface
Indices: TypeAlias = Array | Iterable[SupportsIndex]
Rows: TypeAlias = Array | Iterable[Indices]
BasicIndex: TypeAlias = SupportsIndex | slice | EllipsisType | None
MemoryType: TypeAlias = Literal["host", "cuda", "cuda-managed"]
AtomicOp: TypeAlias = Literal["add", "and", "or", "xor", "swap", "compare_swap"]


class Refusal(TypedDict):
    reason: str
    message: str
    remedy: str | None


class DevicePath(TypedDict):
    pointer: int
    direct_atomics: bool
    reason: str | None


class Rejection(Refusal):
    transport: str


class MemTypeChoice(TypedDict):
    memory: MemoryType
    chosen: str | None
    rejected: list[Rejection]


class Cost(TypedDict):
    latency_ns: float
    piece_ns: float
    gb_s: float


Segment = TypedDict("Segment", {"from": int, "latency_ns": float, "gb_s": float})

Path = TypedDict(
    "Path",
    {
        "op": str,
        "from": int,
        "to": int,
        "transport": str,
        "protocol": str,
        "cost": Cost,
        "predicted": list[Segment],
        "encrypted": bool,
        "description": str,
        "fallback": Rejection | None,
    },
)


class NetworkLink(TypedDict):
    interface: str
    peer: str


class Explanation(TypedDict):
    mem_type: list[MemTypeChoice]
    paths: list[Path]
    rejected: list[Rejection]
    links: list[NetworkLink]


class FileBackend(TypedDict):
    name: str
    memory: list[MemoryType]
    refusal: Refusal | None


class FileExplanation(TypedDict):
    memory: MemoryType
    backend: str
    mode: str
    protocol: str
    description: str
    rejected: list[Rejection]


class PathCount(TypedDict):
    transport: str
    protocol: str
    operations: int
    bytes: int


class TroubleCount(TypedDict):
    transport: str
    fallbacks: int
    errors: int


class InboundCount(TypedDict):
    operation: str
    operations: int
    bytes: int


class LinkCount(NetworkLink):
    sockets: int
    sent: int
    received: int
    failures: int


class Counters(TypedDict):
    paths: list[PathCount]
    fallbacks: int
    errors: int
    troubles: list[TroubleCount]
    taken_back: int
    inbound: list[InboundCount]
    links: list[LinkCount]


class WorkerCounters(TypedDict):
    connections: int
    dropped_connections: int


class Bucket(TypedDict):
    at_most: float
    count: int


class Histogram(TypedDict):
    operation: str
    count: int
    sum: float
    buckets: list[Bucket]


class Metrics(WorkerCounters):
    worker: str
    pending: int
    oldest_pending: float
    traffic: Counters
    latencies: list[Histogram]


class PendingOperation(TypedDict):
    operation: str
    age: float
    peer: str | None
    bytes: int
    waits_for: str
    description: str


class PendingWork(TypedDict):
    stream: int
    stream_name: str
    call: str


class Setting(TypedDict):
    name: str
    value: str
    default: str
    source: str
    help: str


class Transport(TypedDict):
    name: str
    caps: dict[str, Any]
    devices: list[dict[str, Any]]
    refusal: Refusal | None
