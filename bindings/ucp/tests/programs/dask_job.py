"""Sums an array and its transpose on two Dask workers, and again after one has been killed.

The argument is the scheduler's address. With none, it starts a cluster on this host.
"""

import contextlib
import os
import signal
import sys
import time

import dask.array
import numpy as np
from distributed import Client, LocalCluster


def main() -> None:
    local = {"protocol": "ucx", "n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with Client(sys.argv[1] if sys.argv[1:] else LocalCluster(**local)) as client:
        client.wait_for_workers(2)
        pids = client.run(os.getpid)
        assert all(address.startswith("ucx") for address in pids)
        whole = np.random.default_rng(1).integers(1000, size=(2000, 2000))
        array = dask.array.from_array(whole, chunks=500).persist()
        assert np.array_equal((array + array.T).compute(), whole + whole.T)
        moved = client.run(lambda dask_worker: dask_worker.state.transfer_incoming_count_total)
        assert sum(moved.values()) > 0
        victim, pid = pids.popitem()
        os.kill(pid, signal.SIGKILL)
        while victim in client.nthreads():
            time.sleep(0.05)
        assert np.array_equal((array - array.T).compute(), whole - whole.T)
        # A nanny gives its worker 5 s to end, and a restarted one may still be loading.
        with contextlib.suppress(TimeoutError):
            client.shutdown()


if __name__ == "__main__":
    main()
