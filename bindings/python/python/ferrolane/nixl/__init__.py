"""NIXL's Python API on Ferrolane: write `ferrolane.nixl` where a program imports `nixl`.

Both ends of a transfer must use this package. The modules have NIXL's names: `_api`, `_bindings`,
`_utils` and `logging`. As in NIXL, the package has all their names too. `NIXL_LOG_LEVEL` applies
only to a program's own `get_logger`.

`get_xfer_telemetry` and the exporters need `capture_telemetry=True` or `NIXL_TELEMETRY_ENABLE=y`.
An agent reads these variables when it is made. Each name follows `NIXL_TELEMETRY_`.

ENABLE                `y` or `n`. It overrides `capture_telemetry`.
EXPORTER              `BUFFER`, `prometheus` or `NOP`. The default is `BUFFER` if `DIR` is set, and
                      otherwise `NOP`.
ENABLED_METRICS       Patterns of the metrics to export, such as `agent_tx_*,agent_err_*`.
DIR, BUFFER_SIZE      `BUFFER` writes a ring of that many events (4,096) in NIXL's layout, to the
                      file of the agent's name in that folder.
PROMETHEUS_PORT       `prometheus` serves `/metrics` to anybody on this port (9090) of every
                      interface. If the port is taken, it warns and serves nothing.
PROMETHEUS_LOCAL      With `y`, it serves on 127.0.0.1 only.
HISTOGRAM_BUCKETS_US  The bounds of Prometheus's histograms of times, with commas between them.
RUN_INTERVAL          It has no effect, because an event is exported at once.
"""

from ferrolane.nixl._api import (
    DEFAULT_COMM_PORT,
    logger,
    nixl_agent,
    nixl_agent_config,
    nixl_backend_handle,
    nixl_prepped_dlist_handle,
    nixl_thread_sync_t,
    nixl_xfer_handle,
    nixlBind,
)
from ferrolane.nixl._bindings import (
    BLK_SEG,
    DRAM_SEG,
    FILE_SEG,
    HAVE_UCX_GPU_DEVICE_API,
    NIXL_COST_ANALYTICAL_BACKEND,
    NIXL_ERR_BACKEND,
    NIXL_ERR_INVALID_PARAM,
    NIXL_ERR_MISMATCH,
    NIXL_ERR_NOT_ALLOWED,
    NIXL_ERR_NOT_FOUND,
    NIXL_ERR_NOT_POSTED,
    NIXL_ERR_NOT_SUPPORTED,
    NIXL_ERR_REPOST_ACTIVE,
    NIXL_ERR_UNKNOWN,
    NIXL_IN_PROG,
    NIXL_INIT_AGENT,
    NIXL_READ,
    NIXL_SUCCESS,
    NIXL_THREAD_SYNC_DEFAULT,
    NIXL_THREAD_SYNC_NONE,
    NIXL_THREAD_SYNC_RW,
    NIXL_THREAD_SYNC_STRICT,
    NIXL_WRITE,
    OBJ_SEG,
    VRAM_SEG,
    nixl_cost_t,
    nixl_mem_t,
    nixl_status_t,
    nixl_xfer_op_t,
    nixlAgent,
    nixlAgentConfig,
    nixlBackendError,
    nixlCancelledError,
    nixlError,
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlNotSupportedError,
    nixlRegDList,
    nixlRemoteDisconnectError,
    nixlRemoteDList,
    nixlRepostActiveError,
    nixlUnknownError,
    nixlXferDList,
    nixlXferTelemetry,
)
from ferrolane.nixl._install import install
from ferrolane.nixl._utils import ba_buf, free_passthru, malloc_passthru, verify_transfer
from ferrolane.nixl.logging import LOGGING_CONFIG, get_logger, set_log_level_by_env, setup_logging

__all__ = [
    "BLK_SEG",
    "DEFAULT_COMM_PORT",
    "DRAM_SEG",
    "FILE_SEG",
    "HAVE_UCX_GPU_DEVICE_API",
    "LOGGING_CONFIG",
    "NIXL_COST_ANALYTICAL_BACKEND",
    "NIXL_ERR_BACKEND",
    "NIXL_ERR_INVALID_PARAM",
    "NIXL_ERR_MISMATCH",
    "NIXL_ERR_NOT_ALLOWED",
    "NIXL_ERR_NOT_FOUND",
    "NIXL_ERR_NOT_POSTED",
    "NIXL_ERR_NOT_SUPPORTED",
    "NIXL_ERR_REPOST_ACTIVE",
    "NIXL_ERR_UNKNOWN",
    "NIXL_INIT_AGENT",
    "NIXL_IN_PROG",
    "NIXL_READ",
    "NIXL_SUCCESS",
    "NIXL_THREAD_SYNC_DEFAULT",
    "NIXL_THREAD_SYNC_NONE",
    "NIXL_THREAD_SYNC_RW",
    "NIXL_THREAD_SYNC_STRICT",
    "NIXL_WRITE",
    "OBJ_SEG",
    "VRAM_SEG",
    "ba_buf",
    "free_passthru",
    "get_logger",
    "install",
    "logger",
    "malloc_passthru",
    "nixlAgent",
    "nixlAgentConfig",
    "nixlBackendError",
    "nixlBind",
    "nixlCancelledError",
    "nixlError",
    "nixlInvalidParamError",
    "nixlMismatchError",
    "nixlNoTelemetryError",
    "nixlNotAllowedError",
    "nixlNotFoundError",
    "nixlNotPostedError",
    "nixlNotSupportedError",
    "nixlRegDList",
    "nixlRemoteDList",
    "nixlRemoteDisconnectError",
    "nixlRepostActiveError",
    "nixlUnknownError",
    "nixlXferDList",
    "nixlXferTelemetry",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_cost_t",
    "nixl_mem_t",
    "nixl_prepped_dlist_handle",
    "nixl_status_t",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
    "nixl_xfer_op_t",
    "set_log_level_by_env",
    "setup_logging",
    "verify_transfer",
]
