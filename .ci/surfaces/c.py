"""The surface of a C header that cbindgen has made."""

import re

from . import Item, Surface

STRUCT = re.compile(
    r"(?P<comment>(?:^//.*\n)*)^typedef (?:struct|union)[ \w]*\{(?P<body>[^}]*)\} (?P<name>\w+);",
    re.MULTILINE,
)
# The last word of a parameter, unless that is its only one or names a pointer to a function.
PARAMETER_NAME = re.compile(r"(?<=[ *])(?<!\(\*)(?<!, )\w+(?=(\[\w*\])*[,)])")
# A macro, a pointer to a function, a function, or anything else.
NAME = re.compile(r"#define (\w+)|\(\*(\w+)\)|(\w+)\(|(\w+)(?:\[\w*\])*$")


def statements(code: str) -> list[str]:
    """Each macro or declaration, without comments, layout, bodies and the names of parameters."""
    code = re.sub(r'^extern "C" \{|^\} // extern.*', "", code, flags=re.MULTILINE)
    code = re.sub(r"//.*|^#(?!define).*|__attribute__\(\(.*?\)\)+", "", code, flags=re.MULTILINE)
    code = re.sub(r"\) \{\n.*?\n\}", ");", code, flags=re.DOTALL)
    code = re.sub(r"^#.*", r";\g<0>;", code, flags=re.MULTILINE)
    parts = [" ".join(part.split()).replace("( ", "(") for part in code.split(";") if part.strip()]
    return [part if part.startswith("#") else PARAMETER_NAME.sub("", part) for part in parts]


def name_of(statement: str) -> str:
    if found := NAME.search(statement):
        return found[found.lastindex or 0]
    raise ValueError(f"`{statement}` declares no name")


def surface(header: str) -> Surface:
    items: Surface = {}
    for struct in STRUCT.finditer(header):
        item, members = items.setdefault(struct["name"], Item()), statements(struct["body"])
        for place, member in enumerate(members):
            item.offer(f"the member {name_of(member)}", (place, member))
        if "Fixed." in struct["comment"]:
            item.offer("its fixed size", len(members))
    for statement in statements(STRUCT.sub("", header)):
        items.setdefault(name_of(statement), Item()).offer("its declaration", statement)
    return items
