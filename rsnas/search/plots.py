"""The plots of a search: the winning cells or widths, the course of pruning, and the front."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import Bbox

from rsnas.card import ModelCard
from rsnas.nets.base import Net
from rsnas.nets.genotype import CELL_KINDS, INNER_NODES, EdgeOp, Genotype
from rsnas.nets.narrowing import layer_widths
from rsnas.search.candidates import Candidate, Constraints, Round, pareto_front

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
_INCHES_PER_ROW = 0.24


def plot_cells(path: Path, genotype: Genotype) -> None:
    """Save the normal and the reduction cell as graphs."""
    figure = Figure(figsize=(11, 8), layout="constrained")
    for axes, kind in zip(figure.subplots(len(CELL_KINDS)), CELL_KINDS, strict=True):
        _draw_cell(axes, genotype.edge_ops(kind))
        axes.set_title(f"{kind.capitalize()} cell", loc="left")
    figure.savefig(path)


def plot_widths(path: Path, selected: Net, parent: Net) -> None:
    """Save the width of each layer of the parent, and beside that, of the selected net."""
    columns = {"parent": layer_widths(parent), "selected": layer_widths(selected)}
    rows = len(columns["parent"])
    figure = Figure(figsize=(11, 1 + _INCHES_PER_ROW * rows), layout="constrained")
    panels = figure.subplots(1, len(columns), sharex=True)
    for axes, (title, widths), color in zip(panels, columns.items(), (_GRAY, _BLUE), strict=True):
        bars = axes.barh(list(widths), list(widths.values()), color=color)
        axes.bar_label(bars, padding=2, size=_LABEL_SIZE)
        axes.set(title=f"{title}: {len(widths)} layers", xlabel="channels", ylim=(rows, -1))
        axes.margins(x=0.08)
        axes.tick_params("y", labelsize=_LABEL_SIZE)
    figure.savefig(path)


def plot_pruning(path: Path, rounds: Sequence[Round]) -> None:
    """Save the live operations, the MACs and the weight of the resource loss, round by round."""
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    live_axes, macs_axes, weight_axes = figure.subplots(1, 3)
    weights = [entry.coefficient for entry in rounds]
    if any(weights):
        weight_axes.set_yscale("symlog", linthresh=min(filter(None, weights)))
    _draw_steps(live_axes, "Live operations", [entry.live for entry in rounds])
    _draw_steps(macs_axes, "MACs per pixel", [entry.macs_per_pixel for entry in rounds])
    _draw_steps(weight_axes, "Resource coefficient", weights)
    figure.savefig(path)


def plot_pareto_front(
    path: Path,
    ranked: Sequence[Candidate],
    parent: Candidate | None,
    *,
    card: ModelCard,
    constraints: Constraints,
) -> None:
    """Save each candidate's score against its size and its latency, over a table of them all.

    Each point is labelled with its rank, which is also the name of its file.
    """
    table_height = _INCHES_PER_ROW * (len(ranked) + 1)
    figure = Figure(figsize=(10, 4.2 + table_height), layout="constrained")
    panels = figure.subplot_mosaic(
        [["parameters", "latency"], ["table", "table"]], height_ratios=(3.4, table_height)
    )
    unit = "image" if card.task == "classification" else "megapixel"
    labels = {
        "parameters": "parameters",
        "latency": f"ms of one core per {unit}, in {ranked[0].precision}",
    }
    for cost, label in labels.items():
        _draw_candidates(panels[cost], ranked, cost)
        limit = getattr(constraints, cost)
        # A limit far above every candidate would squeeze them all into a corner.
        if limit <= 2 * max(getattr(candidate, cost) for candidate in ranked):
            panels[cost].axvline(limit, color=_GRAY, linestyle=":", label="limit")
        panels[cost].set_xlabel(label)
        panels[cost].locator_params("x", nbins=5)
        panels[cost].margins(0.1)
    panels["parameters"].xaxis.set_major_formatter(EngFormatter(sep=""))
    panels["parameters"].set_ylabel("validation score" + ("" if parent else " of the supernet"))
    legends = (panels[cost].get_legend_handles_labels() for cost in labels)
    handles, names = max(legends, key=lambda legend: len(legend[0]))
    figure.legend(handles, names, loc="outside upper center", ncols=len(names))
    _draw_table(panels["table"], ranked, parent)
    figure.savefig(path)


def _draw_table(axes: Axes, ranked: Sequence[Candidate], parent: Candidate | None) -> None:
    """List the candidates from the largest, with what each gains and loses against the parent."""
    rows = []
    for candidate in sorted(ranked, key=lambda candidate: -candidate.parameters):
        role = {ranked[0]: " (selected)", parent: " (parent)"}.get(candidate, "")
        row = {
            "candidate": f"{ranked.index(candidate) + 1}{role}",
            "parameters": f"{candidate.parameters:,}",
            "ms": f"{candidate.latency:.3g}",
        }
        if parent:
            row["speed"] = f"{parent.latency / candidate.latency:.2f}x"
        metrics = dict(candidate.validation)
        if len(metrics) == 2:
            del metrics["score"]  # as the mean of the other metrics, it would repeat the only one
        for name, value in metrics.items():
            row[name] = f"{value:.3f}"
            if parent and candidate is not parent:
                row[name] += f" ({value - parent.validation[name]:+.3f})"
        rows.append(row)
    cells = [list(row.values()) for row in rows]
    axes.table(cells, colLabels=list(rows[0]), bbox=Bbox.unit(), edges="horizontal")
    axes.set_axis_off()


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
        scores = [candidate.score for candidate in members]
        axes.scatter(costs, scores, s=50, color=color, marker=marker, label=label)
    for rank, candidate in enumerate(ranked, start=1):
        point = (getattr(candidate, cost), candidate.score)
        axes.annotate(str(rank), point, (5, 3), textcoords="offset points", size=_LABEL_SIZE)
