"""Time whole commands in this checkout against another, such as that of the last release.

Both run in this Python environment, in turns, with default settings on the same inputs. It prints
a Markdown table, in which a speed-up above 1 means that this checkout is faster. The inputs are
made once, and kept in the folder.
"""

import compileall
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import Timing, argument_parser, data_folder, time_command
from benchmarks.gaofen import make_package
from benchmarks.mosaics import Mosaic, make_chips, make_mosaic, make_sparse_vrt, make_town

_THIS_CHECKOUT = Path(__file__).resolve().parent.parent
_SCENE_SIDE = 15_000
_CHIPS = 200
_TOWN_SIDE = 8_600  # about 50,000 buildings
_VRT_SIDE = 100_000
_SMALL_SIDE = 512
_LARGE_SIDE = 6_144
# Makes the call of the API that a command line stands for, whose options must all have values.
_API = """
import sys, itertools
from rsnas import api
name, *words = sys.argv[1:]
inputs = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
flags, values = words[len(inputs) :: 2], words[len(inputs) + 1 :: 2]
keys = [{"-o": "output", "-m": "model"}.get(flag, flag[2:]) for flag in flags]
getattr(api, name)(*inputs, **dict(zip(keys, values)))
"""


@dataclass
class Bench:
    """A checkout, with the inputs that it is timed on.

    Attributes:
        checkout: Its folder.
        folder: Where the inputs are kept.
        scale: Scales the sides of the large inputs.
        model: A building model, in place of the checkout's own.
        uses_api: Whether commands run through the Python API.
    """

    checkout: Path
    folder: Path
    scale: float
    model: Path | None
    uses_api: bool = False

    def run(self, *arguments: object) -> Timing:
        """Run a command. With -P, the working directory cannot shadow the checkout."""
        env = os.environ | {"PYTHONPATH": str(self.checkout)}
        program = ("-c", _API) if self.uses_api else ("-m", "rsnas")
        return time_command(sys.executable, "-P", *program, *arguments, env=env)

    def write(self, *arguments: object, name: str = "") -> Timing:
        """Run a command with `-o`, which is an empty folder or the file `name` in it."""
        output = self.folder / "output"
        shutil.rmtree(output, ignore_errors=True)
        return self.run(*arguments, "-o", output / name)

    def segment(self, *arguments: object) -> Timing:
        """Run `rsnas segment`."""
        return self.write("segment", *arguments, *(["-m", self.model] if self.model else []))

    def segment_package(self) -> Timing:
        """Segment a raw GF-2 package."""
        package, dem = make_package(self.folder, self.scale)
        return self.segment(package, "--dem", dem)

    def classify(self) -> Timing:
        """Classify the training split of EuroSAT. Release 0.4.0 comes with no classifier."""
        is_bundled = (self.checkout / "rsnas/models/scenes.onnx").exists()
        model = [] if is_bundled else ["-m", self.classifier]
        return self.write("classify", _eurosat() / "train", *model, name="labels.csv")

    def mosaic(self, side: int) -> Mosaic:
        """Return a square scene with its ground truth."""
        scaled = max(round(side * self.scale), _SMALL_SIDE)
        return make_mosaic(self.folder, scaled, scaled)

    @property
    def classifier(self) -> Path:
        """The net that `train` takes by default for a classifier. Its weights do not matter."""
        run = self.folder / "classifier"
        model = self.folder / "classifier.onnx"
        if not model.exists():
            self.run("train", _eurosat(), "--time", "10s", "-o", run)
            self.run("export", run, "-o", model)
        return model


class Row(NamedTuple):
    """A row of the table: its title, what it times, and whether the other checkout runs it too."""

    title: str
    time: Callable[[Bench], Timing]
    runs_in_other: bool = True


_TARGETS = {
    "scene": Row("segment, 15,000 px", lambda b: b.segment(b.mosaic(_SCENE_SIDE).scene)),
    "chips": Row("segment, 200 chips", lambda b: b.segment(make_chips(b.folder, _CHIPS))),
    "town": Row(
        "segment, a dense town",
        lambda b: b.segment(make_town(b.folder, round(_TOWN_SIDE * b.scale))),
    ),
    "gf2": Row("segment, a GF-2 package", Bench.segment_package),
    "sheet": Row("segment, 512 px", lambda b: b.segment(b.mosaic(_SMALL_SIDE).scene)),
    # Release 0.4.0 takes many minutes.
    "vrt": Row(
        "segment, the same in a VRT of 100,000 px",
        lambda b: b.segment(make_sparse_vrt(b.mosaic(_SMALL_SIDE).scene, _VRT_SIDE)),
        runs_in_other=False,
    ),
    "classify": Row("classify, 10,000 files", Bench.classify),
}


def _tile(bench: Bench, side: int) -> Timing:
    scene, truth = bench.mosaic(side)
    return bench.write("tile", scene, "--labels", truth)


def _evaluate(bench: Bench, side: int) -> Timing:
    scene, truth = bench.mosaic(side)
    footprints = replace(bench, uses_api=False).segment(scene).record["vectors"]
    return bench.run("evaluate", footprints, "--truth", truth)


def _train(bench: Bench, dataset: str) -> Timing:
    return bench.write("train", data_folder() / "buildings" / dataset, "--time", "1s")


def _export(bench: Bench) -> Timing:
    _train(bench, "accra")
    return bench.run("export", bench.folder / "output", "-o", bench.folder / "output/model.onnx")


def _compare(bench: Bench, side: int) -> Timing:
    scene = bench.mosaic(side).scene
    return bench.write("compare", scene, make_town(bench.folder, side), name="changes.gpkg")


def _rows_by_size(
    name: str, time: Callable[[Bench, int], Timing], *, is_new: bool
) -> dict[str, Row]:
    def row(side: int) -> Row:
        return Row(f"{name}, {side:,} px", lambda b: time(b, side), runs_in_other=not is_new)

    return {f"{name}-small": row(_SMALL_SIDE), name: row(_LARGE_SIDE)}


_OTHERS = {
    **_rows_by_size("tile", _tile, is_new=False),
    **_rows_by_size("evaluate", _evaluate, is_new=False),
    **_rows_by_size(
        "polygonize", lambda b, side: b.write("polygonize", b.mosaic(side).truth), is_new=True
    ),
    **_rows_by_size("compare", _compare, is_new=True),
    "train-small": Row("train for 1 s on accra", lambda b: _train(b, "accra")),
    "train": Row("train for 1 s on mixed", lambda b: _train(b, "mixed")),
    "export": Row("export", _export),
}
_ROWS = _TARGETS | _OTHERS
_COLUMNS = (
    "Command",
    "This, s",
    "This, CPU s",
    "This, MB",
    "Other, s",
    "Other, MB",
    "Speed-up",
    "By CPU time",
)


def main() -> None:
    """Print a row for each command."""
    parser = argument_parser(__doc__)
    parser.add_argument("other", type=Path, help="the folder of the other checkout")
    parser.add_argument("folder", type=Path, help="where the inputs (3 GB) are made and kept")
    parser.add_argument("--rows", nargs="+", choices=_ROWS, help="time only these")
    parser.add_argument("--others", action="store_true", help="time the other commands instead")
    parser.add_argument("--api", action="store_true", help="compare with its own API instead")
    parser.add_argument("--model", type=Path, help="an ONNX building model for both to run")
    parser.add_argument("--rounds", type=int, default=1, help="take the best of so many rounds")
    parser.add_argument("--scale", type=float, default=1.0, help="scale the large inputs' sides")
    arguments = parser.parse_args()
    # Python would otherwise fall back on the installed rsnas without a word.
    if not (arguments.other / "rsnas/__main__.py").is_file():
        parser.error(f"{arguments.other}: is not a checkout of rsnas")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    other = arguments.other.resolve()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    benches = []
    for checkout in (_THIS_CHECKOUT, other):
        compileall.compile_dir(checkout / "rsnas", quiet=1)  # as pip does when it installs
        benches.append(Bench(checkout, arguments.folder, arguments.scale, arguments.model))

    if arguments.api:
        benches[1] = replace(benches[0], uses_api=True)

    print(f"| {' | '.join(_COLUMNS)} |")
    print("|---" * len(_COLUMNS) + "|")
    for name in arguments.rows or (_OTHERS if arguments.others else _TARGETS):
        row = _ROWS[name]
        runners = benches if row.runs_in_other or arguments.api else benches[:1]
        rounds = [[row.time(bench) for bench in runners] for _ in range(arguments.rounds)]
        best = [min(each, key=lambda timing: timing.seconds) for each in zip(*rounds, strict=True)]
        print(_format_row(row.title, *best), flush=True)


def _eurosat() -> Path:
    return data_folder() / "scenes/eurosat"


def _format_row(title: str, this: Timing, other: Timing | None = None) -> str:
    cells = [title, f"{this.seconds:.1f}", f"{this.cpu_seconds:.1f}", f"{this.peak_mb:.0f}"]
    if other:
        speed_ups = other.seconds / this.seconds, other.cpu_seconds / this.cpu_seconds
        cells += [f"{other.seconds:.1f}", f"{other.peak_mb:.0f}", *(f"{s:.2f}" for s in speed_ups)]
    else:
        cells += ["Not run", "", "", ""]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
