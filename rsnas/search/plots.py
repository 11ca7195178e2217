"""The plots of a search: the winning cells, the course of pruning, and the Pareto front."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, EdgeOp, Genotype
from rsnas.search.candidates import Candidate, pareto_front
from rsnas.search.one_shot import Round

_OUTPUT_NODE = INNER_NODES[-1] + 1
_NODE_LABELS = {0: "0\nk - 2", 1: "1\nk - 1", _OUTPUT_NODE: "concat"}
_NODE_AREA = 1300  # square points
_NODE_RADIUS = 19  # points
_CURVATURE = 0.4
_LABEL_SIZE = 8  # points
_LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "pad": 1, "alpha": 0.85}
_BLUE = "#1f77b4"
_ORANGE = "#e6550d"
_GRAY = "#999999"
_LIGHT_BLUE = "#deebf7"
_LIGHT_GRAY = "#eeeeee"
# The attribute of a candidate that each panel of the Pareto front shows, and its axis label.
_COST_LABELS = {"parameters": "parameters", "latency": "ms of one core per megapixel"}


def plot_cells(path: Path, genotype: Genotype) -> None:
    """Save the normal and the reduction cell as graphs."""
    figure = Figure(figsize=(11, 8), layout="constrained")
    for axes, kind in zip(figure.subplots(len(CELL_KINDS)), CELL_KINDS, strict=True):
        _draw_cell(axes, genotype.edge_ops(kind))
        title = f"{kind.capitalize()} cell"
        if kind not in genotype.cell_kinds:
            title += " (not used at this depth)"
        axes.set_title(title, loc="left")
    figure.savefig(path)


def plot_pruning(path: Path, rounds: Sequence[Round]) -> None:
    """Save the live operations, the MACs and the weight of the resource loss, round by round."""
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    live_axes, macs_axes, weight_axes = figure.subplots(1, 3)
    weights = [entry.coefficient for entry in rounds]
    if any(weights):
        weight_axes.set_yscale("symlog", linthresh=1e-5)
    _draw_steps(live_axes, "Live operations", [entry.live for entry in rounds])
    _draw_steps(macs_axes, "MACs per pixel", [entry.macs_per_pixel for entry in rounds])
    _draw_steps(weight_axes, "Pruning coefficient", weights)
    figure.savefig(path)


def plot_pareto_front(path: Path, ranked: Sequence[Candidate], score_label: str) -> None:
    """Save each candidate's first score against its size and against its latency.

    Each point is labelled with its rank, which is also the name of its genotype file.
    """
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, len(_COST_LABELS), sharey=True)
    for axes, (cost, label) in zip(panels, _COST_LABELS.items(), strict=True):
        _draw_candidates(axes, ranked, cost)
        axes.set_xlabel(label)
        axes.locator_params("x", nbins=5)
    panels[0].set_ylabel(score_label)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path)


def _draw_cell(axes: Axes, edge_ops: Sequence[EdgeOp]) -> None:
    """Draw the nodes in a row, the operations as arcs above, and the output's arcs below."""
    operations_by_edge = defaultdict(list)
    for op in edge_ops:
        operations_by_edge[op.source, op.node].append(op.operation)
    for (source, node), names in operations_by_edge.items():
        _draw_arc(axes, source, node, curvature=-_CURVATURE, color=_BLUE)
        x = (source + node) / 2
        y = _CURVATURE * (node - source) / 2
        label = "\n".join(names)
        axes.text(x, y, label, ha="center", va="bottom", size=_LABEL_SIZE, bbox=_LABEL_BOX)
    for node in INNER_NODES:
        _draw_arc(axes, node, _OUTPUT_NODE, curvature=_CURVATURE / 2, color=_GRAY)
    for node in range(_OUTPUT_NODE + 1):
        color = _LIGHT_BLUE if node in INNER_NODES else _LIGHT_GRAY
        axes.scatter(node, 0, s=_NODE_AREA, c=color, zorder=3)
        axes.text(node, 0, _NODE_LABELS.get(node, str(node)), ha="center", va="center", zorder=4)
    axes.set(xlim=(-0.4, _OUTPUT_NODE + 0.4), ylim=(-0.55, 1.4), aspect="equal")
    axes.set_axis_off()


def _draw_arc(axes: Axes, start: int, end: int, *, curvature: float, color: str) -> None:
    arrow = FancyArrowPatch(
        (start, 0),
        (end, 0),
        connectionstyle=f"arc3,rad={curvature}",
        arrowstyle="-|>",
        color=color,
        shrinkA=_NODE_RADIUS,
        shrinkB=_NODE_RADIUS,
        mutation_scale=14,
    )
    axes.add_patch(arrow)


def _draw_steps(axes: Axes, title: str, values: Sequence[float]) -> None:
    axes.step(range(1, len(values) + 1), values, where="post")
    axes.set(title=title if any(values) else f"{title} (not in use)", xlabel="round")
    axes.set_ylim(bottom=0)


def _draw_candidates(axes: Axes, ranked: Sequence[Candidate], cost: str) -> None:
    front = pareto_front(ranked)
    dominated = [candidate for candidate in ranked if candidate not in front]
    for label, members, color, marker in (
        ("dominated", dominated, _GRAY, "o"),
        ("Pareto front", front, _BLUE, "o"),
        ("selected", ranked[:1], _ORANGE, "*"),
    ):
        costs = [getattr(candidate, cost) for candidate in members]
        scores = [candidate.scores[0] for candidate in members]
        axes.scatter(costs, scores, s=50, color=color, marker=marker, label=label)
    for rank, candidate in enumerate(ranked, start=1):
        point = (getattr(candidate, cost), candidate.scores[0])
        axes.annotate(str(rank), point, (5, 3), textcoords="offset points", size=_LABEL_SIZE)
