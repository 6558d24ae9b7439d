"""What a library gives its users, in a form that two releases can be compared in."""

from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Item:
    """A public name. A program may break if it loses an offer, or gains a demand."""

    offers: set[tuple[str, str]] = field(default_factory=set)  # what, and in which form
    demands: set[str] = field(default_factory=set)

    def offer(self, what: str, form: object = "") -> None:
        self.offers.add((what, str(form)))


Surface = dict[str, Item]


def breaks(old: Surface, new: Surface) -> Iterator[tuple[str, str]]:
    """Each broken item's name, and what has happened to it."""
    gone = old.keys() - new.keys()
    for name, before in sorted(old.items()):
        if name in gone:
            # The members of what is gone need no mention.
            if not any(name.startswith((f"{it}::", f"{it}.")) for it in gone):
                yield name, "it is gone"
            continue
        lost = {f"{what} has changed or is gone" for what, _ in before.offers - new[name].offers}
        gained = {f"it now has {what}" for what in new[name].demands - before.demands}
        if lost or gained:
            yield name, "; ".join(sorted(lost | gained))
