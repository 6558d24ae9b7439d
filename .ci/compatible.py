"""Checks that the changelog lists every break of the Rust, C and Python APIs since the release."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from surfaces import Surface, breaks, c, python, rust
from workspace import ROOT, judge, output

RELEASE = "be847ea372704f2de5d0f8c4b9048fe97c26d2d4"

CRATES = ("ferrolane", "ferrolane-cuda", "ferrolane-groups", "ferrolane-uct")
HEADERS = ("bindings/c/include/ferrolane.h", "uct/include/ferrolane_plugin.h")
NIXL = [f"ferrolane.nixl{it}" for it in ("", "._api", "._bindings", "._utils", ".logging")]
MODULES = ("ferrolane", "ferrolane.groups", *NIXL)
WORK = ROOT / "target/compatible"


def surface(root: Path) -> Surface:
    environment = os.environ | {
        "CARGO_TARGET_DIR": str(WORK),
        "RUSTC_BOOTSTRAP": "1",
        "RUSTDOCFLAGS": rust.RUSTDOC_FLAGS,
    }
    document = ["doc", "--locked", "--lib", "--no-deps", *(f"--package={it}" for it in CRATES)]
    # The two trees share the folder, and cargo would take one's crates for the other's.
    for command in (["clean", "--workspace"], ["clean", "--doc"], document):
        subprocess.run(["cargo", "--quiet", *command], cwd=root, env=environment, check=True)
    items = python.surface(root / "bindings/python/python", MODULES)
    for header in HEADERS:
        items |= c.surface((root / header).read_text())
    for crate in CRATES:
        items |= rust.surface(WORK / f"doc/{crate.replace('-', '_')}.json")
    return items


def listed(changelog: str) -> set[str]:
    """The names in the first column of the table under "Unreleased", "Upgrading"."""
    for heading, end in (("## Unreleased", "## "), ("### Upgrading", "### ")):
        changelog = changelog.partition(f"\n{heading}\n")[2].partition(f"\n{end}")[0]
    rows = [line.strip().split("|")[1:-1] for line in changelog.splitlines() if line[:1] == "|"]
    # A row that gives no step does not count.
    firsts = [row[0] for row in rows if len(row) > 1 and row[-1].strip()]
    return set(re.findall(r"`([^`]+)`", " ".join(firsts)))


def unlisted(old: Surface, new: Surface, changelog: str) -> Iterator[str]:
    accepted = listed(changelog)
    for name, what in breaks(old, new):
        if name not in accepted:
            yield f"`{name}` is broken, and CHANGELOG.md has no upgrade step for it: {what}"


def faults(release: str) -> Iterator[str]:
    if subprocess.call(["git", "cat-file", "-e", release], cwd=ROOT, stderr=subprocess.DEVNULL):
        yield f"this clone lacks the released commit {release}; try `git fetch --unshallow`"
        return
    with tempfile.TemporaryDirectory() as folder:
        output("git", "archive", f"--output={folder}/released.tar", release)
        output("tar", "-xf", "released.tar", cwd=Path(folder))
        old = surface(Path(folder))
    yield from unlisted(old, surface(ROOT), (ROOT / "CHANGELOG.md").read_text())


if __name__ == "__main__":
    judge(faults(RELEASE), f"CHANGELOG.md lists every break since {RELEASE[:7]}")
