"""The crates of a workspace, as cargo sees them."""

import json
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


@dataclass
class Crate:
    name: str
    folder: Path  # from the workspace's root
    published: bool
    manifest: dict[str, Any]


def output(*command: str | Path, cwd: Path = ROOT) -> str:
    return subprocess.check_output(command, cwd=cwd, text=True)


def crates(root: Path = ROOT) -> list[Crate]:
    metadata = json.loads(output("cargo", "metadata", "--no-deps", "--format-version=1", cwd=root))
    return [
        Crate(
            name=package["name"],
            folder=Path(package["manifest_path"]).parent.relative_to(root),
            published=package["publish"] != [],
            manifest=package,
        )
        for package in metadata["packages"]
    ]


def judge(faults: Iterable[str], verdict: str) -> None:
    """Fails with the faults, or prints the verdict if there are none."""
    if report := "\n".join(f"error: {fault}" for fault in faults):
        sys.exit(report)
    print(verdict)
