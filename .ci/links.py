"""Checks that each relative link of the Markdown pages leads to a file, and to a heading in it."""

import re
from collections.abc import Iterator
from pathlib import Path

from workspace import ROOT, judge, output

CODE = re.compile(r"(?ms)^```.*?^```")
LINK = re.compile(r"\]\((?!\w+:)([^)#]*)(?:#([^)]*))?\)")


def prose(page: Path) -> str:
    return CODE.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """The headings, as GitHub spells them in a link."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", it).lower().replace(" ", "-") for it in headings}


def faults(name: str) -> Iterator[str]:
    page = ROOT / name
    for path, anchor in LINK.findall(prose(page)):
        target = page.parent / path if path else page
        if not target.exists():
            yield f"{name} links to {path}, which does not exist"
        elif anchor and anchor not in anchors(target):
            yield f"{name} links to {path}#{anchor}, which is no heading"


if __name__ == "__main__":
    pages = output("git", "ls-files", "*.md").splitlines()
    judge((it for page in pages for it in faults(page)), f"the links of {len(pages)} pages work")
