"""Shows that `compatible.py` sees each kind of break, and takes no harmless change for one."""

import os
import subprocess
import tempfile
import unittest
from collections.abc import Callable
from pathlib import Path

from compatible import faults, unlisted
from surfaces import Item, Surface, breaks, c, python, rust

# A text to replace, its replacement, and the items that this breaks.
Change = tuple[str, str, str]

CRATE = """
mod inner {
    #[derive(Clone)]
    pub struct Handle(u8);
    impl Handle {
        pub fn get<'a, T>(&'a self, from: &'a T) -> u32 { 0 }
    }
}
pub use inner::Handle;
pub use std::io::Error;
pub struct Open { pub len: usize }
pub enum Closed { A }
#[non_exhaustive]
pub enum Growing { B }
pub trait Plug { fn name(&self); }
"""
CRATE_CHANGES = [
    ("inner", "elsewhere", ""),
    ("<'a, T>(&'a self, from: &'a T)", "<'b, U>(&'b self, source: &'b U)", ""),
    ("{ B }", "{ B, C }", ""),
    ("fn name(&self);", "fn name(&self) {} fn more(&self) {}", ""),
    ("u32", "u64", "it::Handle::get"),
    ("pub fn get", "pub unsafe fn get", "it::Handle::get"),
    ("pub fn get", "#[doc(hidden)] pub fn get", "it::Handle::get"),
    ("#[derive(Clone)]", "", "it::Handle"),
    ("Handle(u8)", "Handle(*const u8)", "it::Handle"),
    ("pub use inner::Handle;", "", "it::Handle"),
    ("std::io::Error", "std::fmt::Result as Error", "it::Error"),
    ("pub len: usize", "pub len: usize, more: u8", "it::Open"),
    ("pub len: usize", "pub len: u8", "it::Open::len"),
    ("{ A }", "{ A, B }", "it::Closed"),
    ("{ B }", "{ C }", "it::Growing::B"),
    ("pub trait", "pub unsafe trait", "it::Plug"),
    ("fn name(&self);", "fn name(&self); fn more(&self);", "it::Plug"),
]

HEADER = """
#define LIMIT 8
typedef struct handle handle;
// Fixed.
typedef struct {
    size_t len;
} piece;
typedef struct {
    size_t struct_size;
    void (*close)(void *user);
} options;
int put(handle *from,
        const uint8_t shape[3],
        size_t count);
"""
HEADER_CHANGES = [
    ("*from", "*source", ""),
    ("shape[3],\n        size_t count", "sizes[3], size_t number", ""),
    ("*user", "*data", ""),
    ("} options", "    int more;\n} options", ""),
    ("size_t count", "int count", "put"),
    ("[3]", "[4]", "put"),
    ("LIMIT 8", "LIMIT 9", "LIMIT"),
    ("typedef struct handle handle;", "", "handle"),
    ("} piece", "    int more;\n} piece", "piece"),
    ("    void (*close)", "    int more;\n    void (*close)", "options"),
    ("*close", "*shut", "options"),
]

STUB = """
class Worker(Base):
    def put(self, data, /, offset=0, *, stream=None): ...
    @property
    def address(self): ...
    def _helper(self): ...
"""
STUB_CHANGES = [
    ("data", "array", ""),
    ("stream=None", "stream=None, more=1", ""),
    ("_helper", "_other", ""),
    ("offset", "at", "it.Worker.put"),
    ("offset=0", "offset=1", "it.Worker.put"),
    ("offset=0", "more=1, offset=0", "it.Worker.put"),
    ("stream=None", "stream=None, more", "it.Worker.put"),
    ("@property", "", "it.Worker.address"),
    ("(Base)", "", "it.Worker"),
    ("Worker", "Other", "it.Worker it.Worker.address it.Worker.put"),
]

CHANGELOG = """# Changelog

## Unreleased

### Gains

| `gain` | It is faster. |

### Upgrading

| What | Change | Step |
|---|---|---|
| `first`, `second` | They are `unsafe`. | Call `aside`. |
| `stepless` | It is gone. | |

## 0.1.0

### Upgrading

| `earlier` | It is gone. | Do without. |
"""


def crate_surface(code: str) -> Surface:
    with tempfile.TemporaryDirectory() as folder:
        command = ["rustdoc", *rust.RUSTDOC_FLAGS.split(), "--edition=2024", "--crate-name=it", "-"]
        environment = os.environ | {"RUSTC_BOOTSTRAP": "1"}
        subprocess.run(command, input=code, text=True, cwd=folder, env=environment, check=True)
        return rust.surface(Path(folder, "doc/it.json"))


def package_surface(stub: str) -> Surface:
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "it")
        package.mkdir()
        (package / "__init__.py").write_text("from ._native import Worker\n__all__ = ['Worker']")
        (package / "_native.pyi").write_text(stub)
        return python.surface(Path(folder), ["it"])


class Compatible(unittest.TestCase):
    def check(self, surface: Callable[[str], Surface], code: str, changes: list[Change]) -> None:
        old = surface(code)
        for before, after, broken in changes:
            with self.subTest(f"{before} -> {after}"):
                self.assertIn(before, code)
                found = breaks(old, surface(code.replace(before, after)))
                self.assertEqual([name for name, _ in found], broken.split())

    def test_rust(self) -> None:
        self.check(crate_surface, CRATE, CRATE_CHANGES)

    def test_c(self) -> None:
        self.check(c.surface, HEADER, HEADER_CHANGES)

    def test_python(self) -> None:
        self.check(package_surface, STUB, STUB_CHANGES)

    def test_only_a_break_with_an_unreleased_upgrade_step_passes(self) -> None:
        refused = ["aside", "earlier", "gain", "stepless", "unknown"]
        old = {name: Item() for name in ["first", "second", *refused]}
        self.assertEqual([it.split("`")[1] for it in unlisted(old, {}, CHANGELOG)], refused)

    def test_a_missing_release_fails(self) -> None:
        (fault,) = faults("1" * 40)
        self.assertIn("lacks the released commit", fault)


if __name__ == "__main__":
    unittest.main()
