"""Checks that each published crate's package is whole, without the time that building it takes."""

import os
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from workspace import ROOT, Crate, crates, judge

INCLUDED = re.compile(rb'(?:include(?:_str|_bytes)?!\(\s*|#\[path = )"([^"]+)"')


def faults(crate: Crate, packages: Path) -> Iterator[str]:
    for key in ("description", "license", "readme", "keywords", "categories"):
        if not crate.manifest[key]:
            yield f"{crate.name} has no {key}"

    top = f"{crate.name}-{crate.manifest['version']}"
    with tarfile.open(packages / f"{top}.crate") as package:
        files = package.getnames()
        for licence in ("LICENSE-APACHE", "LICENSE-MIT"):
            if f"{top}/{licence}" not in files:
                yield f"{crate.folder} has no link to {licence}"
        for name in files:
            if name.endswith(".rs") and (source := package.extractfile(name)):
                for path in map(bytes.decode, INCLUDED.findall(source.read())):
                    if os.path.normpath(Path(name).parent / path) not in files:
                        yield f"{name} includes {path}, which is not in the package"


published = [crate for crate in crates() if crate.published]
with tempfile.TemporaryDirectory() as target:
    command = ["cargo", "package", "--quiet", "--locked", "--no-verify", "--allow-dirty"]
    command += [f"--target-dir={target}", *(f"--package={crate.name}" for crate in published)]
    subprocess.run(command, cwd=ROOT, check=True)
    judge(
        (fault for crate in published for fault in faults(crate, Path(target, "package"))),
        f"{len(published)} crates are packaged whole",
    )
