"""The Python examples of the README and the docs. Each test gives a block the names that its page
speaks of, and checks what it did."""

import re
from pathlib import Path
from types import SimpleNamespace

import frameworks
import numpy
from support import TIMEOUT, python

import ferrolane
import ferrolane.groups

ROOT = Path(__file__).parents[3]
BLOCKS = {
    f"{page.stem}_{number}": code
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    for number, code in enumerate(re.findall(r"(?ms)^```python.*?\n(.*?)^```", page.read_text()), 1)
}


def run(block, **names):
    """Gives the block's variables."""
    names |= {"ferrolane": ferrolane, "numpy": numpy}
    exec(compile(BLOCKS[block], block, "exec"), names)  # noqa: S102
    return names


def test_every_block_has_a_test():
    # `test_nixl.py` and `test_torch.py` run those.
    assert {name for name in BLOCKS if f"test_{name}" not in globals()} == {"nixl_1", "pytorch_1"}


def test_collectives_1():
    assert run("collectives_1")["everyone"].tolist() == [[1] * 4]


def test_files_1(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("weights.bin").write_bytes(b"head weights")
    assert run("files_1", worker=pair.worker, tensor=bytearray(7), offset=5)["tensor"] == b"weights"


def test_groups_1():
    whole = numpy.random.rand(96, 64, 48)
    found = run("groups_1", whole=whole)
    assert (found["y"].view(found["b"]) == whole).all()


def test_kernels_1(gpu, pair):
    inbox, arrived = (pair.context.alloc(8, "cuda") for _ in range(2))
    regions, launched = [pair.owner.expose(it) for it in (inbox, arrived)], []
    names = {"inbox": inbox, "arrived": arrived, "launch": launched.append}
    names |= {"inbox_key": regions[0].key, "arrived_key": regions[1].key}
    found = run("kernels_1", worker=pair.worker, endpoint=pair.endpoint, **names)
    assert len(launched) == 1
    assert repr(found["handle"]) == "DeviceHandle(closed)"


def test_python_1(gpu, tmp_path):
    with (
        python(BLOCKS["python_1"], cwd=tmp_path) as sender,
        python(BLOCKS["python_1"], "receive", cwd=tmp_path) as receiver,
    ):
        assert receiver.communicate(timeout=TIMEOUT)[0] == "hello\n"
        assert sender.wait(TIMEOUT) == receiver.returncode == 0


def test_python_2(pair):
    buffer = pair.context.alloc(1024)
    found = run("python_2", context=pair.context, remote=pair.share(buffer))
    found["theirs"][3, 127] = 1.5
    assert buffer[-2:].read() == numpy.float16(1.5).tobytes()
    assert found["ours"].nbytes == 1 << 20
    found.clear()


def test_python_3(gpu, pair):
    driver, signal = frameworks.Driver(), pair.owner.signal()
    activations, target = (driver.array(numpy.full(64, it, "u1")) for it in (7, 0))
    producer = {"to_consumer": pair.endpoint, "ready": pair.endpoint.import_signal(signal.key)}
    producer |= {"activations": activations, "remote": pair.share(target)}
    with driver.stream() as stream:
        run("python_3", to_producer=pair.back, signal=signal, stream=stream, **producer)
        assert (driver.values(target) == 7).all()


def test_python_4(gpu, pair):
    driver = frameworks.Driver()
    ours, theirs = (driver.array(numpy.full(64, it, "u1")) for it in (7, 0))
    # A ring of one.
    right, left = pair.worker.connect(pair.worker.address), pair.worker.accept().wait(TIMEOUT)
    names = {"worker": pair.worker, "right": right, "left": left, "ours": ours, "theirs": theirs}
    with driver.stream() as stream:
        run("python_4", stream=stream, tag=1, **names)
        assert (driver.values(theirs) == 7).all()


def test_tensors_1(pair):
    cache, target = numpy.random.rand(128, 4096), numpy.zeros((128, 4096))
    region = pair.owner.expose(target)
    peer = {"address": pair.owner.address, "key": region.key}
    run("tensors_1", context=pair.context, worker=pair.worker, cache=cache, **peer)
    assert pair.owner.notification().wait(TIMEOUT).header == b"request 1"
    assert (target[[0, 127]] == cache[[7, 2]]).all()


def test_tensors_2(gpu, pair):
    driver, target = frameworks.Driver(), pair.context.alloc(3, "cuda")
    table = driver.array(numpy.array([[2, 0], [0, 1]]))
    ours = pair.context.register(driver.array(numpy.frombuffer(b"abc", "u1"))).blocks(1)
    theirs = pair.share(target).blocks(1)
    run("tensors_2", endpoint=pair.endpoint, ours=ours, theirs=theirs, table=table)
    assert target.read() == b"ca\0"


def test_tensors_3(pair):
    cache, theirs = numpy.random.rand(5, 8, 128), numpy.zeros((5, 8, 128))
    run("tensors_3", worker=pair.owner, endpoint=pair.endpoint, cache=cache, theirs=theirs)
    assert (theirs[:, 6:] == cache[:, 2:4]).all()
    assert not theirs[:, :6].any()


def test_tensors_4(pair):
    theirs = {"embed": numpy.random.rand(4, 3), "qkv": numpy.zeros((6, 2))}
    region, column, ours = pair.owner.expose_all(theirs), numpy.zeros(2), numpy.random.rand(3, 2, 2)
    names = {"column": column, "hidden": 2, "state_dict": dict(zip("qkv", ours, strict=True))}
    run("tensors_4", endpoint=pair.endpoint, key=region.key, **names)
    assert (column == theirs["embed"][::2, -1]).all()
    assert (theirs["qkv"] == ours.reshape(6, 2)).all()


def test_tensors_5(pair):
    whole, up, down = numpy.random.rand(4, 4), numpy.zeros((2, 4)), numpy.zeros((4, 2))
    last_row = ferrolane.Shard.chunk(whole[3:], 0, 3, 4)
    model = SimpleNamespace(state_dict=lambda: {"up": last_row, "down": last_row})
    names = {"up": up, "down": down, "norm": numpy.zeros(4), "tp_rank": 1, "tp_size": 2}
    run("tensors_5", worker=pair.owner, endpoint=pair.endpoint, model=model, **names)
    assert (up[1] == whole[3]).all() and (down[3] == whole[3, 2:]).all()
    assert not up[0].any() and not down[:3].any()


def test_troubleshooting_1(pair):
    found = run("troubleshooting_1", context=pair.context, run_task=lambda: None)
    assert found["scope"].pending == []
