"""Writes the rows of `side_by_side.py` as Markdown tables and SVG plots."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from measuring import Shape, shown, size_text, table_row

OURS, UCX, NIXL, COPY = "Ferrolane", "UCX", "NIXL", "plain copy"
COLOURS = {OURS: "#d55e00", UCX: "#0072b2", NIXL: "#009e73", COPY: "#888888"}
LEVEL = 0.95


@dataclass(frozen=True)
class Row:
    """Each tool's microseconds for one operation of a shape."""

    route: str
    shape: Shape
    path: str
    rounds: int
    times: dict[str, float]

    def ratio(self) -> float | None:
        """Our speed, in times the quicker peer's."""
        peers = [self.times[it] for it in (UCX, NIXL) if it in self.times]
        return min(peers) / self.times[OURS] if peers else None

    def is_lost(self) -> bool:
        """Whether we are more than 5% behind."""
        return (self.ratio() or 1) < LEVEL

    def ratio_text(self) -> str:
        """In bold if the row is lost."""
        return f"**{shown(self.ratio())}**" if self.is_lost() else shown(self.ratio())

    def gb_s(self, tool: str) -> float:
        """The tool's rate of payload."""
        return self.shape.size * self.shape.blocks / self.times[tool] / 1e3


def ratio_table(rows: list[Row]) -> Iterator[str]:
    """A line for each route and test, and a column for each size."""
    columns = list(dict.fromkeys(str(it.shape) for it in rows))
    cells = {(it.route, it.shape.test, str(it.shape)): it.ratio_text() for it in rows}
    yield table_row(["Route", "Test", *columns])
    yield "|---|---|" + "--:|" * len(columns)
    for route, test in dict.fromkeys(key[:2] for key in cells):
        yield table_row([route, test, *(cells.get((route, test, it), "") for it in columns)])


def time_table(rows: list[Row]) -> Iterator[str]:
    """A line for each row, with every tool's time."""
    yield table_row(["Route", "Test", "Size", "Our path", *COLOURS, "Ratio", "Rounds"])
    yield "|---|---|--:|---|" + "--:|" * (len(COLOURS) + 2)
    for it in rows:
        times = [shown(it.times.get(tool)) for tool in COLOURS]
        work = [it.route, it.shape.test, str(it.shape), it.path]
        yield table_row([*work, *times, it.ratio_text(), str(it.rounds)])


def plot_sizes(rows: list[Row], route: str) -> Figure:
    """A panel for each test: bandwidth or time against size."""
    tests = list(dict.fromkeys(it.shape.test for it in rows))
    height = (len(tests) + 3) // 4
    figure = Figure(figsize=(13, 3 * height), layout="constrained")
    figure.suptitle(route)
    for at, test in enumerate(tests):
        axes, is_rate = figure.add_subplot(height, 4, at + 1), test.endswith("_bw")
        own = sorted((it for it in rows if it.shape.test == test), key=lambda it: it.shape)
        for tool, colour in COLOURS.items():
            if points := [it for it in own if tool in it.times]:
                values = [it.gb_s(tool) if is_rate else it.times[tool] for it in points]
                axes.loglog([it.shape.size for it in points], values, ".-", c=colour, label=tool)
        ticks = [it.shape.size for it in own][::-2]
        axes.set(title=test, ylabel="GB/s" if is_rate else "microseconds")
        axes.set_xticks(ticks, map(size_text, ticks))
        axes.minorticks_off()
    figure.axes[0].legend()
    return figure


def plot_lists(rows: list[Row], route: str) -> Figure:
    """A group of bars for each shape."""
    figure = Figure(figsize=(8, 1 + 0.55 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="GB/s", title=f"list_put, {route}")
    tools = [tool for tool in (COPY, OURS, NIXL) if all(tool in it.times for it in rows)]
    for offset, tool in enumerate(tools):
        places = [at + (offset + 0.5) / (len(tools) + 0.6) for at in range(len(rows))]
        rates = [it.gb_s(tool) for it in rows]
        bars = axes.barh(places, rates, 1 / (len(tools) + 0.6), color=COLOURS[tool], label=tool)
        axes.bar_label(bars, [shown(it) for it in rates], padding=3, fontsize=8)
    axes.set_yticks([at + 0.42 for at in range(len(rows))], [str(it.shape) for it in rows])
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    figure.legend(loc="outside lower center", ncols=len(tools), frameon=False)
    return figure


def write_report(rows: list[Row], folder: Path, title: str) -> None:
    """Writes `README.md` and the plots, and prints the ratios."""
    lists = [it for it in rows if it.shape.blocks > 1]
    ranges = sorted((it for it in rows if it.shape.blocks == 1), key=lambda it: it.shape.size)
    routes = list(dict.fromkeys(it.route for it in rows))
    ranges.sort(key=lambda it: (routes.index(it.route), it.shape.test.endswith("_lat")))
    lost = [it for it in rows if it.is_lost()]
    rated = sum(it.ratio() is not None for it in rows)
    summary = [
        f"# {title}\n",
        "A ratio is Ferrolane's speed in times the quicker of UCX and NIXL. Times are microseconds",
        f"for one operation. {len(lost)} of {rated} rows, in bold, are more than 5% behind.",
        *("\n## Ratios\n", *(ratio_table(ranges) if ranges else ())),
        *(("", *ratio_table(lists)) if lists else ()),
        *(("\n## The rows that we lose\n", *time_table(lost)) if lost else ()),
    ]
    print("\n".join(summary))

    plots = {}
    for route in routes:
        if own := [it for it in ranges if it.route == route]:
            plots[f"{route}.svg"] = plot_sizes(own, route)
        if own := [it for it in lists if it.route == route and it.shape.test == "list_put"]:
            plots[f"{route}_lists.svg"] = plot_lists(own, route)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        for name, figure in plots.items():
            figure.savefig(folder / name, metadata={"Date": None, "Creator": None})
    details = ["\n## Plots\n", ", ".join(f"[{Path(it).stem}]({it})" for it in plots)]
    details += ["\n## Every row\n", *time_table(rows), ""]
    (folder / "README.md").write_text("\n".join(summary + details))
