"""Imported in a child of `multiprocessing`, which may end by `os._exit` and so skip `atexit`."""

import multiprocessing.util
import threading

from ._native import prepare_exit

# It is the child's one call between joining its threads and its end.
_HOOK = "_flush_std_streams"
_flush = getattr(multiprocessing.util, _HOOK)


def _flush_and_deliver() -> None:
    _flush()
    if not threading.main_thread().is_alive():
        prepare_exit()


setattr(multiprocessing.util, _HOOK, _flush_and_deliver)
