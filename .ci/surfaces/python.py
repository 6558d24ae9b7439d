"""The surface of a Python package, from its source and stubs. Annotations are no part of it."""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

from . import Item, Surface

Function = ast.FunctionDef | ast.AsyncFunctionDef


def is_public(name: str) -> bool:
    return not name.startswith("_") or (name.endswith("__") and name != "__slots__")


def definitions(body: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    for node in body:
        if isinstance(node, Function | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from ((it.id, node) for it in ast.walk(target) if isinstance(it, ast.Name))


def attributes(cls: ast.ClassDef) -> Iterator[str]:
    """Those that its methods assign to `self`."""
    for node in ast.walk(cls):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def describe_function(item: Item, function: Function) -> None:
    marks = {ast.unparse(decorator) for decorator in function.decorator_list}
    if "property" in marks or f"{function.name}.setter" in marks:
        item.offer("the attribute" if "property" in marks else "its setter")
        return
    item.offer("its way of being called", (type(function).__name__, "staticmethod" in marks))
    given = function.args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    parameters = zip(positional + given.kwonlyargs, defaults, strict=True)
    for place, (it, default) in enumerate(parameters):
        name = f"number {place + 1}" if it in given.posonlyargs else it.arg
        item.offer(f"the parameter {name}")
        if it in given.args:
            item.offer(f"the place of {name}", place)
        if default is None:
            item.demands.add(f"the required parameter {name}")
        else:
            item.offer(f"the default of {name}", ast.unparse(default))
    for stars, rest in (("*args", given.vararg), ("**kwargs", given.kwarg)):
        if rest:
            item.offer(stars)


@cache
def parse(folder: Path, module: str) -> tuple[str, list[ast.stmt]]:
    """The package that a module's imports are relative to, and its code. Another's has none."""
    stem = folder / module.replace(".", "/")
    for file in (Path(f"{stem}{end}") for end in (".py", ".pyi", "/__init__.py", "/__init__.pyi")):
        if file.exists():
            package = module if file.stem == "__init__" else module.rpartition(".")[0]
            return package, ast.parse(file.read_text(), file).body
    return "", []


def look_up(folder: Path, module: str, name: str) -> Iterator[tuple[str, ast.stmt]]:
    """The definitions of a name, each with the module that it is in."""
    package, body = parse(folder, module)
    yield from ((module, node) for defined, node in definitions(body) if defined == name)
    for node in body:
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    yield from look_up(folder, source, alias.name)


def describe(items: Surface, folder: Path, path: str, module: str, node: ast.stmt) -> None:
    item = items.setdefault(path, Item())
    if isinstance(node, Function):
        describe_function(item, node)
    elif isinstance(node, ast.ClassDef):
        for base in map(ast.unparse, node.bases):
            inherited = list(look_up(folder, module, base))
            if is_public(base):
                item.offer(f"the base {base.partition('[')[0]}")
            for source, definition in inherited:
                describe(items, folder, path, source, definition)
        for name, member in definitions(node.body):
            if is_public(name):
                describe(items, folder, f"{path}.{name}", module, member)
        for name in filter(is_public, attributes(node)):
            items.setdefault(f"{path}.{name}", Item()).offer("the attribute")
    else:
        item.offer("the attribute")
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            item.offer("its value", ast.unparse(node.value))


def surface(folder: Path, modules: Iterable[str]) -> Surface:
    """`folder` holds the package. A module offers its `__all__`, or else what it defines."""
    items: Surface = {}
    for module in modules:
        defined = dict(definitions(parse(folder, module)[1]))
        listed = defined.get("__all__")
        names = ast.literal_eval(listed.value) if isinstance(listed, ast.Assign) else defined
        for name in filter(is_public, names):
            items.setdefault(f"{module}.{name}", Item())
            for source, node in look_up(folder, module, name):
                describe(items, folder, f"{module}.{name}", source, node)
    return items
