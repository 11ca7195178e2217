"""Pictures of a search: the two cells, the pruning over the rounds, and the front."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, EdgeOp, Genotype
from rsnas.search.candidates import Candidate, pareto_front
from rsnas.search.one_shot import Round

_OUTPUT = INNER_NODES[-1] + 1
_NODE_NAMES = {0: "0\nk - 2", 1: "1\nk - 1", _OUTPUT: "join"}
_BEND = 0.4
_BLUE, _ORANGE, _GRAY = "#1f77b4", "#e6550d", "#999999"


def draw_cells(path: Path, genotype: Genotype) -> None:
    figure = Figure(figsize=(11, 8), layout="constrained")
    for axes, kind in zip(figure.subplots(len(CELL_KINDS)), CELL_KINDS, strict=True):
        _draw_cell(axes, genotype.links(kind))
        unused = " (not used at this depth)" * (kind not in genotype.kinds)
        axes.set_title(f"{kind.capitalize()} cell{unused}", loc="left")
    figure.savefig(path)


def _draw_cell(axes: Axes, links: list[EdgeOp]) -> None:
    """Nodes in a row, operations arching over them, and the output's arcs below."""

    def arc(start: int, end: int, bend: float, color: str) -> None:
        style = {"connectionstyle": f"arc3,rad={bend}", "arrowstyle": "-|>", "color": color}
        sizes = {"shrinkA": 19, "shrinkB": 19, "mutation_scale": 14}
        axes.add_patch(FancyArrowPatch((start, 0), (end, 0), **style, **sizes))  # type: ignore[arg-type]

    on_edge = defaultdict(list)
    for link in links:
        on_edge[link.source, link.node].append(link.operation)
    for (source, node), names in on_edge.items():
        arc(source, node, -_BEND, _BLUE)
        top = ((source + node) / 2, _BEND * (node - source) / 2)
        paper = {"facecolor": "white", "edgecolor": "none", "pad": 1, "alpha": 0.85}
        axes.text(*top, "\n".join(names), ha="center", va="bottom", size=8, bbox=paper)
    for node in INNER_NODES:
        arc(node, _OUTPUT, _BEND / 2, _GRAY)
    for node in range(_OUTPUT + 1):
        axes.scatter(node, 0, 1300, "#deebf7" if node in INNER_NODES else "#eeeeee", zorder=3)
        axes.text(node, 0, _NODE_NAMES.get(node, str(node)), ha="center", va="center", zorder=4)
    axes.set(xlim=(-0.4, _OUTPUT + 0.4), ylim=(-0.55, 1.4), aspect="equal")
    axes.set_axis_off()


def draw_rounds(path: Path, rounds: Sequence[Round]) -> None:
    curves: dict[str, list[float]] = {
        "Live candidates": [state.live for state in rounds],
        "Multiply-adds per pixel": [state.macs_per_pixel for state in rounds],
        "Pruning coefficient": [state.coefficient for state in rounds],
    }
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, 3), curves.items(), strict=True):
        axes.step(range(1, len(rounds) + 1), values, where="post")
        if title.startswith("Pruning") and any(values):
            axes.set_yscale("symlog", linthresh=1e-5)
        axes.set(title=title if any(values) else f"{title} (not in use)", xlabel="round")
        axes.set_ylim(bottom=0)
    figure.savefig(path)


def draw_front(path: Path, ranked: Sequence[Candidate], score_name: str) -> None:
    """Each point carries its rank, which names its genotype file."""
    figure, front = Figure(figsize=(10, 4.2), layout="constrained"), pareto_front(ranked)
    groups = {
        "beaten": (_GRAY, "o", [c for c in ranked if c not in front]),
        "Pareto set": (_BLUE, "o", front),
        "chosen": (_ORANGE, "*", ranked[:1]),
    }
    costs = {"parameters": "parameters", "latency": "ms of one core per megapixel"}
    for axes, (cost, label) in zip(figure.subplots(1, 2, sharey=True), costs.items(), strict=True):
        for name, (color, marker, members) in groups.items():
            points = [getattr(c, cost) for c in members], [c.scores[0] for c in members]
            axes.scatter(*points, s=50, color=color, marker=marker, label=name)
        for rank, candidate in enumerate(ranked, start=1):
            point = (getattr(candidate, cost), candidate.scores[0])
            axes.annotate(str(rank), point, (5, 3), textcoords="offset points", size=8)
        axes.set_xlabel(label)
        axes.locator_params("x", nbins=5)
    figure.axes[0].set_ylabel(score_name)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path)
