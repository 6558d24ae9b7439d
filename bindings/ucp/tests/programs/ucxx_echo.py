"""An echo server and its client on UCXX, as Dask uses it, each in a process of its own."""

import asyncio
import subprocess
import sys

import numpy as np
import ucxx

SIZES = (1, 5000, 3 << 20)


async def serve():
    ended = asyncio.Event()

    async def echo(ep):
        for size in SIZES:
            data = np.empty(size, np.uint8)
            await ep.recv(data)
            await ep.send(data)
            await ep.am_send(await ep.am_recv())
            await ep.send_multi(await ep.recv_multi())
        while ep.alive:
            await asyncio.sleep(0.01)
        ended.set()

    listener = ucxx.create_listener(echo)
    print(listener.port, flush=True)
    await ended.wait()


async def ask(port):
    ep = await ucxx.create_endpoint("127.0.0.1", port)
    for size in SIZES:
        data, back = np.random.randint(0, 256, size, np.uint8), np.zeros(size, np.uint8)
        await ep.send(data)
        await ep.recv(back)
        await ep.am_send(data)
        echoes = [back, await ep.am_recv()]
        await ep.send_multi([data, data])
        echoes += await ep.recv_multi()
        assert [bytes(it) for it in echoes] == [bytes(data)] * 4
    await ep.close()


if sys.argv[1:] == ["serve"]:
    asyncio.run(serve())
else:
    with subprocess.Popen([sys.executable, __file__, "serve"], stdout=subprocess.PIPE) as server:
        asyncio.run(ask(int(server.stdout.readline())))
    assert server.returncode == 0
