"""Checks that the arrows of docs/architecture.md point one way, between crates and inside them."""

import re
from collections.abc import Iterator
from pathlib import Path

import folders
from folders import Rules
from workspace import ROOT, Crate, crates, judge

# A crate's layer is its top folder. These are the layers that each may be built from.
PRODUCT = {
    *["uct", "cuda", "topology", "net", "transports"],
    *["ucp", "groups", "device", "tools", "bindings"],
}
MAY_USE: dict[str, set[str]] = {
    "uct": set(),
    "cuda": set(),
    "topology": set(),
    "net": {"uct"},
    "transports": {"uct", "cuda", "topology", "net"},
    "ucp": {"uct", "net", "transports", "topology"},
    "groups": {"ucp", "cuda"},
    "device": {"ucp", "cuda"},
    "tools": {"groups", "ucp", "cuda"},
    "bindings": {"bindings", "tools", "groups", "device", "ucp", "cuda"},
    "harness": PRODUCT | {"harness"},
    "tests": PRODUCT | {"harness", "tests"},
}

# The folders of `ucp/src`. Each may import only those before it.
UCP = [
    *["base", "select", "config", "sys", "wire", "handshake", "memory", "request", "lane"],
    *["peer", "keys", "transfer", "message", "stream", "worker", "api", "fuzz"],
]

# The rules inside a crate, by its folder. Every other crate of the product has the default `Rules`.
INSIDE = {
    "net": Rules(most_impl_files=4),
    "tools": Rules(
        imports={
            "common": [],
            "spec": ["common"],
            "measure": ["common", "spec"],
            "report": ["common", "spec"],
            "remote": ["common", "spec", "measure"],
            "commands": ["common", "spec", "measure", "report", "remote"],
            "cli": ["common", "remote", "commands"],
        },
        unsafe=["common/memory.rs", "measure", "remote/process.rs"],
        clockless=["common", "spec", "report", "commands"],
    ),
    "ucp": Rules(
        imports={folder: UCP[:at] for at, folder in enumerate(UCP)},
        unsafe=["sys", "memory", "lane", "stream", "worker/lock.rs", "api"],
        clockless=["base", "select", "wire", "handshake", "request", "lane", "peer", "message"],
        most_impl_files=4,
    ),
}

NEUTRAL = ("ucp", "uct")
LIST_OF_TRANSPORTS = Path("ucp/src/memory/builtin.rs")
CUDA = re.compile(r"\b(ferrolane[-_]cuda|cudarc|libcuda|cu[A-Z]\w+\()")
# The last three are also ordinary words, and are names only as a whole string.
TRANSPORT = re.compile(
    r'\b(ferrolane_tl_\w+|cuda_ipc|cuda_copy|shm|cma|cufile|ofi)\b|"(self|tcp|posix)"'
)


def wrong_dependencies(crate: Crate) -> Iterator[str]:
    layer = crate.folder.parts[0]
    if layer not in MAY_USE:
        yield f"{crate.folder} is in no layer"
        return
    for dependency in crate.manifest["dependencies"]:
        name = dependency["name"]
        if layer in NEUTRAL and CUDA.match(name):
            yield f"{crate.folder} depends on {name}, but must not use CUDA"
        elif "path" in dependency and dependency["kind"] != "dev":
            used = Path(dependency["path"]).relative_to(ROOT).parts[0]
            if used not in MAY_USE[layer]:
                yield f"{crate.folder} depends on {name}, but {layer} must not use {used}"


def wrong_names(source: Path) -> Iterator[str]:
    code = re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", (ROOT / source).read_text())[0]
    for number, line in enumerate(code.splitlines(), 1):
        line = line.partition("//")[0]
        if found := CUDA.search(line):
            yield f"{source}:{number} uses CUDA: {found[0]}"
        if source != LIST_OF_TRANSPORTS and (found := TRANSPORT.search(line)):
            yield f"{source}:{number} names {found[0]}, which only {LIST_OF_TRANSPORTS} may"


def faults() -> Iterator[str]:
    unused = dict(INSIDE)
    for crate in crates():
        yield from wrong_dependencies(crate)
        if crate.folder.parts[0] in PRODUCT:
            source, rules = crate.folder / "src", unused.pop(str(crate.folder), Rules())
            yield from folders.faults(ROOT / source, rules, source)
    yield from (f"{folder} has rules, but is no crate of the product" for folder in unused)
    for layer in NEUTRAL:
        for source in sorted(ROOT.glob(f"{layer}/src/**/*.rs")):
            if source.name != "tests.rs":
                yield from wrong_names(source.relative_to(ROOT))


judge(faults(), "the layers' arrows point one way")
