"""Time whole commands in this checkout against another, such as that of the last release.

Both run in this Python environment, in turns, with the same inputs and the same model file. Each
time is the least CPU time of several rounds. It prints a Markdown table, in which a ratio above 1
means that this checkout costs more.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.common import Timing, argument_parser, rsnas, time_command
from benchmarks.mosaics import make_mosaic
from rsnas.inference.model import BUNDLED_MODEL

_THIS_CHECKOUT = Path(__file__).resolve().parent.parent
# With -P, the working directory cannot shadow the checkout that PYTHONPATH names.
_PROGRAM = (sys.executable, "-P", "-m", "rsnas")
_SMALL_SIZE = 512
_LARGE_SIZE = 5_000


def main() -> None:
    """Print a row for each command."""
    parser = argument_parser(__doc__)
    parser.add_argument("other", type=Path, help="the folder of the other checkout")
    parser.add_argument(
        "--model", type=Path, default=BUNDLED_MODEL, help="an ONNX building model that both read"
    )
    parser.add_argument("--rounds", type=int, default=3, help="how often each command is timed")
    arguments = parser.parse_args()
    # Python would otherwise fall back on the installed rsnas without a word.
    if not (arguments.other / "rsnas/__main__.py").is_file():
        parser.error(f"{arguments.other}: is not a checkout of rsnas")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        output = work / "output"
        this_env = _environment(_THIS_CHECKOUT, work / "bytecode")
        other_env = _environment(arguments.other.resolve(), work / "bytecode")
        commands = _commands(work, arguments.model, output)

        def run(command: list[object], env: dict[str, str]) -> Timing:
            shutil.rmtree(output, ignore_errors=True)
            return time_command(*_PROGRAM, *command, env=env)

        print("| Command | This, CPU s | Other, CPU s | CPU ratio | Peak memory ratio |")
        print("|---|---|---|---|---|")
        for name, command in commands.items():
            # The first round compiles the bytecode, and does not count.
            rounds = [
                (run(command, this_env), run(command, other_env))
                for _ in range(1 + arguments.rounds)
            ]
            these, others = zip(*rounds[1:], strict=True)
            print(_format_row(name, these, others), flush=True)


def _environment(checkout: Path, bytecode: Path) -> dict[str, str]:
    """Return variables under which a checkout is imported, and cached without writing into it."""
    env = os.environ | {"PYTHONPATH": str(checkout), "PYTHONPYCACHEPREFIX": str(bytecode)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    return env


def _commands(work: Path, model: Path, output: Path) -> dict[str, list[object]]:
    """Make the inputs in `work`, and return each command's arguments by the name of its row."""
    small = make_mosaic(work, _SMALL_SIZE, _SMALL_SIZE)
    large = make_mosaic(work, _LARGE_SIZE, _LARGE_SIZE)
    predicted = rsnas("segment", large.scene, "-m", model, "-o", work / "predicted")["vectors"]
    return {
        "--help": ["--help"],
        f"segment, {_SMALL_SIZE:,} px": ["segment", small.scene, "-m", model, "-o", output],
        f"segment, {_LARGE_SIZE:,} px": ["segment", large.scene, "-m", model, "-o", output],
        f"tile, {_LARGE_SIZE:,} px": ["tile", large.scene, "--labels", large.truth, "-o", output],
        f"evaluate, {_LARGE_SIZE:,} px": ["evaluate", predicted, "--truth", large.truth],
        "info, a scene and a model": ["info", large.scene, model],
    }


def _format_row(name: str, these: tuple[Timing, ...], others: tuple[Timing, ...]) -> str:
    this_cpu = min(timing.cpu_seconds for timing in these)
    other_cpu = min(timing.cpu_seconds for timing in others)
    this_peak = min(timing.peak_mb for timing in these)
    other_peak = min(timing.peak_mb for timing in others)
    figures = (this_cpu, other_cpu, this_cpu / other_cpu, this_peak / other_peak)
    cells = [name, *(f"{figure:.2f}" for figure in figures)]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
