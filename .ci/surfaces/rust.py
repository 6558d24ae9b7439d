"""The surface of a crate, from the JSON in which rustdoc describes it."""

import json
import re
from pathlib import Path
from typing import Any

from . import Item, Surface

Node = dict[str, Any]

RUSTDOC_FLAGS = "-Zunstable-options --output-format=json --cap-lints=allow"
# Other dependencies' traits are not promised.
PROMISED_TRAITS = re.compile(r"(core|alloc|std|ferrolane\w*)::|serde\w*::Serialize")
# The compiler adds these by itself, and no documented program depends on them.
INCIDENTAL_TRAITS = re.compile(r"::(Freeze|UnsafeUnpin|\w*UnwindSafe|Structural\w+|TrivialClone)$")


def unpack(node: Node) -> tuple[str, Any]:
    ((kind, inner),) = node["inner"].items()
    return kind, inner


class Crate:
    def __init__(self, file: Path) -> None:
        self.json = json.loads(file.read_text())
        self.items: Surface = {}
        root = self.json["index"][str(self.json["root"])]
        self.add(root["name"], root)

    def nodes(self, ids: list[int | None]) -> list[Node]:
        """Those that are public."""
        return [self.json["index"][str(it)] for it in ids if str(it) in self.json["index"]]

    def name_of(self, reference: Node) -> str:
        """An item's crate and name, without the private modules between them."""
        if known := self.json["paths"].get(str(reference["id"])):
            return f"{known['path'][0]}::{known['path'][-1]}"
        return str(reference.get("path") or reference["source"]).rpartition("::")[2]

    def form(self, *parts: object) -> str:
        """The same text for the same types, whatever their parameters and lifetimes are called."""
        numbers: dict[str, int] = {}

        def plain(part: Any, key: str = "") -> object:
            match part:
                case {"path": _, "id": _}:
                    return self.name_of(part), plain(part["args"])
                case {"name": str(name), "kind": kind}:
                    return plain(name, "generic"), plain(kind)
                case {"inputs": inputs, "is_c_variadic": _}:
                    types = [(name == "self", plain(it)) for name, it in inputs]
                    return types, plain(part["output"])
                case dict():
                    return {key: plain(value, key) for key, value in part.items()}
                case list() | tuple():
                    return [plain(it, key) for it in part]
                case "Self" | "'static" | "'_":
                    return part
                case str() if key == "generic" or part.startswith("'"):
                    return numbers.setdefault(part, len(numbers))
            return part

        return json.dumps(plain(parts))

    def add(self, path: str, node: Node, within: object = None) -> None:
        """`within` is what a method's `impl` adds to its signature."""
        item, (kind, inner) = self.items.setdefault(path, Item()), unpack(node)
        item.offer(f"the {kind.replace('_', ' ')}")
        match kind:
            case "module":
                self.add_module(path, inner)
            case "function":
                header = inner["header"]
                signature = within, inner["generics"], inner["sig"], header["is_async"]
                item.offer("its signature", self.form(*signature, header["abi"]))
                if header["is_const"]:
                    item.offer("`const`")
                if header["is_unsafe"]:
                    item.demands.add("`unsafe`")
            case "struct" | "union" | "enum" | "variant":
                self.add_data(path, node)
            case "trait":
                self.add_trait(path, inner)
            case "constant":
                item.offer("its type or value", self.form(inner["type"], inner["const"]["value"]))
            case "macro":
                item.offer("its rules", "".join(inner.split()))
            case "assoc_const" | "static":
                item.offer("its type", self.form(inner["type"]))
            case _:
                item.offer("its type", self.form(inner))

    def add_module(self, path: str, module: Node) -> None:
        for node in self.nodes(module["items"]):
            kind, inner = unpack(node)
            if kind != "use":
                self.add(f"{path}::{node['name']}", node)
            elif not (targets := self.nodes([inner["id"]])):
                item = self.items.setdefault(f"{path}::{inner['name']}", Item())
                item.offer("what it re-exports", self.name_of(inner))
            elif inner["is_glob"]:
                self.add_module(path, targets[0]["inner"]["module"])
            else:
                self.add(f"{path}::{inner['name']}", targets[0])

    def add_data(self, path: str, node: Node) -> None:
        item, (kind, inner) = self.items[path], unpack(node)
        match inner.get("kind", inner):
            case {"tuple": ids}:
                hidden = None in ids
            case {"variants": ids, "has_stripped_variants": hidden}:
                pass
            case {"plain": fields} | {"struct": fields} | ({"fields": _} as fields):
                ids, hidden = fields["fields"], fields["has_stripped_fields"]
            case _:
                ids, hidden = [], False
        members = self.nodes(ids)
        for member in members:
            self.add(f"{path}::{member['name']}", member)
        if not hidden and "non_exhaustive" not in node["attrs"]:
            # A literal or a `match` may name them all.
            names = sorted(member["name"] for member in members)
            item.offer(f"its full list of {'variants' if kind == 'enum' else 'fields'}", names)
        if inner.get("discriminant"):
            item.offer("its discriminant", inner["discriminant"]["value"])
        item.offer("its list of generic parameters", self.form(inner.get("generics")))
        for block in self.nodes(inner.get("impls", [])):
            self.add_impl(path, block["inner"]["impl"])

    def add_impl(self, path: str, block: Node) -> None:
        within, members = (block["generics"], block["for"]), self.nodes(block["items"])
        if not block["trait"]:
            for member in members:
                self.add(f"{path}::{member['name']}", member, within)
        elif not block["blanket_impl"] and not block["is_negative"]:
            name = self.name_of(block["trait"])
            if PROMISED_TRAITS.match(name) and not INCIDENTAL_TRAITS.search(name):
                types = [it["inner"] for it in members if "assoc_type" in it["inner"]]
                self.items[path].offer(f"`impl {name}`", self.form(within, block["trait"], types))

    def add_trait(self, path: str, trait: Node) -> None:
        item = self.items[path]
        item.offer("its list of bounds", self.form(trait["generics"], trait["bounds"]))
        if trait["is_dyn_compatible"]:
            item.offer("its use as `dyn`")
        # An `unsafe impl` of a safe trait is an error too.
        item.offer("whether it is `unsafe`", trait["is_unsafe"])
        for member in self.nodes(trait["items"]):
            self.add(f"{path}::{member['name']}", member)
            kind, inner = unpack(member)
            default = {"function": "has_body", "assoc_const": "value", "assoc_type": "type"}[kind]
            if not inner[default]:
                item.demands.add(f"the required member {member['name']}")
        for block in self.nodes(trait["implementations"]):
            self.add_impl(path, block["inner"]["impl"])


def surface(file: Path) -> Surface:
    return Crate(file).items
