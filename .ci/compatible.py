"""Checks that the public crates and the C headers have only gained since the newest release tag."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from workspace import ROOT, crates, judge, output

CRATES = ("ferrolane", "ferrolane-cuda", "ferrolane-groups", "ferrolane-uct")
HEADERS = ("bindings/c/include/ferrolane.h", "uct/include/ferrolane_plugin.h")
SEMVER_CHECKS = "cargo-semver-checks"
SEMVER_CHECKS_VERSION = "0.51.0"
WORK = ROOT / "target/compatible"

STRUCT = re.compile(
    r"(?P<comment>(?:^//.*\n)*)^typedef (?:struct|union)[ \w]*\{(?P<body>[^}]*)\} (?P<name>\w+);",
    re.MULTILINE,
)


def statements(code: str) -> list[str]:
    """Each definition or declaration, without comments, layout and the bodies of functions."""
    code = re.sub(r"//.*", "", code)
    code = re.sub(r"\) \{\n.*?\n\}", ");", code, flags=re.DOTALL)
    code = re.sub(r"^#.*", r";\g<0>;", code, flags=re.MULTILINE)
    return [" ".join(part.split()) for part in code.split(";") if part.strip()]


def header_faults(old: str, new: str) -> Iterator[str]:
    structs = {struct["name"]: statements(struct["body"]) for struct in STRUCT.finditer(new)}
    for struct in STRUCT.finditer(old):
        before, after = statements(struct["body"]), structs.get(struct["name"], [])
        if after[: len(before)] != before:
            yield f"members of {struct['name']} have changed or moved"
        elif after != before and "Fixed." in struct["comment"]:
            yield f"{struct['name']} is fixed, but has grown"
    kept = statements(STRUCT.sub("", new))
    for statement in statements(STRUCT.sub("", old)):
        if statement not in kept:
            yield f"`{statement}` has changed or is gone"


def semver_checks() -> str:
    if found := shutil.which(SEMVER_CHECKS):
        return found
    # Optimising it would take far longer than it runs.
    profile = ['--config=profile.dev.package."*".opt-level=0', "--config=profile.dev.debug=false"]
    install = ["cargo", "install", "--quiet", "--locked", "--debug", *profile, f"--root={WORK}"]
    output(*install, f"{SEMVER_CHECKS}@{SEMVER_CHECKS_VERSION}")
    return str(WORK / "bin" / SEMVER_CHECKS)


def describe(root: Path, names: list[str], into: Path) -> None:
    """Has rustdoc describe crates. Left to itself, the tool would build each one's dependencies."""
    flags = "-Zunstable-options --output-format=json --cap-lints=allow"
    environment = os.environ | {
        "CARGO_TARGET_DIR": str(WORK),
        "RUSTC_BOOTSTRAP": "1",
        "RUSTDOCFLAGS": f"{flags} --document-private-items --document-hidden-items",
    }
    packages = [f"--package={name}" for name in names]
    # The two trees share the folder, and cargo would take one's crates for the other's.
    for command in (["clean", "--workspace"], ["doc", "--lib", "--no-deps", *packages]):
        subprocess.run(["cargo", "--quiet", *command], cwd=root, env=environment, check=True)
    shutil.move(WORK / "doc", into)


def faults(tag: str, scratch: Path) -> Iterator[str]:
    released = scratch / "released"
    released.mkdir()
    output("git", "archive", f"--output={scratch}/released.tar", tag)
    output("tar", "-xf", scratch / "released.tar", cwd=released)
    for header in HEADERS:
        for fault in header_faults((released / header).read_text(), (ROOT / header).read_text()):
            yield f"{header}: {fault}"

    changed = [
        crate.name
        for crate in crates(released)
        if crate.name in CRATES and output("git", "diff", tag, "--", crate.folder / "src")
    ]
    if not changed:
        print(f"no public crate's source has changed since {tag}")
        return

    tool = semver_checks()
    old, new = scratch / "old", scratch / "new"
    describe(released, changed, old)
    describe(ROOT, changed, new)
    for name in changed:
        file = f"{name.replace('-', '_')}.json"
        # The version numbers must not decide: before 1.0 they would allow a break.
        command = [tool, "semver-checks", "--release-type=minor"]
        command += [f"--baseline-rustdoc={old / file}", f"--current-rustdoc={new / file}"]
        if subprocess.call(command, cwd=ROOT) != 0:
            yield f"{name} breaks programs that were written for {tag}"


if tags := output("git", "tag", "--list", "--sort=-version:refname", "v[0-9]*").split():
    with tempfile.TemporaryDirectory() as folder:
        judge(faults(tags[0], Path(folder).resolve()), f"nothing that {tags[0]} offers is broken")
else:
    print("compatibility is not checked: this clone has no release tag (v*) to compare with")
