"""The `rsnas` program: each command's argument and help. The options come from `rsnas.config`.

A command imports its implementation only when it runs, so that `--help` is instant.
"""

import atexit
import gc
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

import rsnas
from rsnas.cli.inputs import read_inputs
from rsnas.cli.options import Mode, Quiet, Verbose, add_command
from rsnas.cli.output import reset_logging, set_verbosity
from rsnas.config.commands.classify import ClassifyConfig, GridConfig
from rsnas.config.commands.compare import CompareConfig
from rsnas.config.commands.evaluate import EvaluateConfig
from rsnas.config.commands.export import ExportConfig
from rsnas.config.commands.finetune import FinetuneConfig
from rsnas.config.commands.info import InfoConfig
from rsnas.config.commands.polygonize import PolygonizeConfig
from rsnas.config.commands.search import SearchConfig
from rsnas.config.commands.segment import SegmentConfig
from rsnas.config.commands.tile import PrepareConfig, TileConfig
from rsnas.config.commands.train import TrainConfig
from rsnas.nets.registry import NAMED
from rsnas.records import Progress, Record
from rsnas.utils.extras import require_training
from rsnas.utils.paths import as_source
from rsnas.utils.signals import install_signal_handlers, signal_exit_code

app = typer.Typer(
    help="Find, train and run very small nets that turn imagery into masks and footprints.\n\n"
    "Example: rsnas segment town.tif -o out/",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

Scenes = Annotated[
    list[str],
    typer.Argument(
        metavar="SCENE",
        help="Images, GF-2 packages, folders, URLs of COGs, or - for a list on stdin.",
    ),
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"rsnas {rsnas.__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    verbose: Verbose = 0,
    quiet: Quiet = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    reset_logging()
    set_verbosity(verbose, quiet=quiet)


@add_command(
    app,
    TileConfig,
    Mode("whole", PrepareConfig, "Write each scene as one Cloud Optimized GeoTIFF, not as tiles."),
)
def tile(scenes: Scenes, config: PrepareConfig, progress: Progress) -> Iterable[Record]:
    """Cut scenes and their labels into a dataset of tiles.

    \b
    Examples:
      rsnas tile town.tif --labels footprints.geojson --resolution 0.3 -o tiles/
      rsnas tile GF2_PMS1_L1A.tar.gz --dem dem.tif --whole -o ortho/
    """
    if isinstance(config, TileConfig):
        from rsnas.commands.tile import tile

        return tile(read_inputs(scenes), config, progress)
    from rsnas.commands.prepare import prepare

    return prepare(read_inputs(scenes), config, progress)


@add_command(app, SearchConfig)
def search(
    dataset: Annotated[
        Path, typer.Argument(help="The output of rsnas tile, or a folder with images/ and labels/.")
    ],
    config: SearchConfig,
    progress: Progress,
) -> Iterable[Record]:
    """Search for a small, fast architecture that suits a dataset.

    \b
    Examples:
      rsnas search tiles/ --time 10m --max-params 250k -o search/
      rsnas search whu/ --space paper --recipe paper --resume -o search/
    """
    require_training("search")
    from rsnas.commands.search import search

    result = search(dataset, config, progress)
    return [result] if result else []


@add_command(app, TrainConfig, epilog=f"Architectures: {', '.join(NAMED)}, timm:NAME.")
def train(
    datasets: Annotated[
        list[Path],
        typer.Argument(
            metavar="DATASET",
            help="One or more outputs of rsnas tile or folders with images/ and labels/, or one "
            "folder with a subfolder for each class.",
        ),
    ],
    config: TrainConfig,
    progress: Progress,
) -> Iterable[Record]:
    """Train a net, and keep the checkpoint that validates best.

    \b
    Examples:
      rsnas train tiles/ --arch search/best.json --time 10m -o run/
      rsnas train tiles/ --init buildings --time 3m -o run/
      rsnas train city/ villages/ --weights 2,1 --val town/ --recipe robust -o run/
      rsnas train gid/ --classes gid5 --arch attention-denseaspp -o run/
    """
    require_training("train")
    from rsnas.commands.train import train

    result = train(datasets, config, progress)
    return [result] if result else []


@add_command(app, FinetuneConfig)
def finetune(scenes: Scenes, config: FinetuneConfig, progress: Progress) -> Iterable[Record]:
    """Improve a model with a few labels or corrections, and write it as an ONNX file.

    \b
    Examples:
      rsnas finetune town.tif --labels corner.gpkg --time 2m -o town.onnx
      rsnas finetune town.tif --add missed.gpkg --remove wrong.gpkg -o town.onnx
      rsnas finetune town.tif --edited out/town.gpkg -o town.onnx
    """
    require_training("finetune")
    from rsnas.commands.finetune import finetune

    return [finetune(read_inputs(scenes), config, progress)]


@add_command(app, ExportConfig)
def export(
    run: Annotated[
        Path, typer.Argument(help="A run folder, an ONNX model, or a bundled model's name.")
    ],
    config: ExportConfig,
    progress: Progress,
) -> Iterable[Record]:
    """Write a trained net as one self-contained ONNX file.

    \b
    Examples:
      rsnas export run/ -o model.onnx
      rsnas export buildings --for deepness -o qgis.onnx
    """
    from rsnas.commands.export import export

    return [export(run, config)]


@add_command(app, SegmentConfig)
def segment(scenes: Scenes, config: SegmentConfig, progress: Progress) -> Iterable[Record]:
    """Turn scenes into masks and building footprints.

    \b
    Examples:
      rsnas segment town.tif -o out/
      find scenes -name '*.tif' | rsnas segment - -m model.onnx -o out/ | jq .polygons
    """
    from rsnas.commands.segment import segment

    return segment(read_inputs(scenes), config, progress)


@add_command(app, PolygonizeConfig)
def polygonize(
    masks: Annotated[
        list[str],
        typer.Argument(
            metavar="MASK",
            help="Binary, probability, instance or class rasters, folders, URLs of COGs, or - for "
            "a list on stdin.",
        ),
    ],
    config: PolygonizeConfig,
    progress: Progress,
) -> Iterable[Record]:
    """Turn any tool's masks into building footprints or land-cover polygons.

    \b
    Examples:
      rsnas polygonize masks/ -o out/
      rsnas polygonize mask.tif --zones wards.gpkg -o out/
    """
    from rsnas.commands.polygonize import polygonize

    return polygonize(read_inputs(masks), config, progress)


@add_command(
    app,
    ClassifyConfig,
    Mode("grid", GridConfig, "Classify each scene cell by cell, into a raster and polygons."),
)
def classify(
    scenes: Scenes, config: ClassifyConfig | GridConfig, progress: Progress
) -> Iterable[Record]:
    """Give a class to each image, or to each cell of a large scene.

    \b
    Examples:
      rsnas classify sentinel2.tif --grid -o out/
      rsnas classify images/ -m model.onnx -o labels.csv
      rsnas classify scene.tif -m model.onnx --grid --cell 640 -o out/
    """
    if isinstance(config, GridConfig):
        from rsnas.commands.classify_grid import classify_grid

        return classify_grid(read_inputs(scenes), config, progress)
    from rsnas.commands.classify import classify

    return classify(read_inputs(scenes), config, progress)


@add_command(app, CompareConfig)
def compare(
    before: Annotated[
        str, typer.Argument(help="The reference: a layer of buildings, or the earlier imagery.")
    ],
    after: Annotated[str, typer.Argument(help="A layer of buildings, or the later imagery.")],
    config: CompareConfig,
    progress: Progress,
) -> Iterable[Record]:
    """Find the buildings that are new, removed or changed between two dates or maps.

    \b
    Examples:
      rsnas compare 2023.tif 2025.tif -o changes.gpkg
      rsnas compare osm.gpkg 2025.tif --zones wards.gpkg -o changes.gpkg
    """
    from rsnas.commands.compare import compare

    return [compare(as_source(before), as_source(after), config, progress)]


@add_command(app, EvaluateConfig)
def evaluate(
    predictions: Annotated[
        list[str],
        typer.Argument(
            metavar="PREDICTION",
            help="Masks, polygon files, output folders of rsnas segment, ONNX models, or - for a "
            "list on stdin.",
        ),
    ],
    config: EvaluateConfig,
    progress: Progress,
) -> Iterable[Record]:
    """Measure masks, polygons or a model against the ground truth.

    \b
    Examples:
      rsnas evaluate out/town.gpkg --truth footprints.geojson --map errors.png
      rsnas evaluate model.onnx --truth dataset/
    """
    from rsnas.commands.evaluate import evaluate

    return evaluate(read_inputs(predictions), config, progress)


@add_command(app, InfoConfig)
def info(
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT",
            help="Paths, URLs, names of architectures or bundled models, or - for a list on stdin.",
        ),
    ],
    config: InfoConfig,
    progress: Progress,
) -> Iterable[Record]:
    """Describe scenes, datasets, runs, models or architectures, or list the bundled models.

    \b
    Examples:
      rsnas info
      rsnas info town.tif tiles/ run/ model.onnx
      rsnas info rbpc --classes 5
    """
    from rsnas.commands.info import info

    return info(read_inputs(inputs) if inputs else None, config)


def main() -> None:
    """Run the program, and exit quietly with the shell's code after Ctrl-C or SIGTERM."""
    install_signal_handlers()
    # Collecting every module's garbage at exit would take a fifth of a small run's time.
    atexit.register(gc.freeze)
    # At the default of 700, collections take 4 to 10% of `segment`, and free next to nothing.
    gc.set_threshold(20_000)
    # A signal that lands in a library's import or finalizer surfaces as some other error.
    sys.unraisablehook = _report_unless_interrupted
    try:
        app(prog_name="rsnas")
    except BaseException:
        if signal_exit_code() is None:
            raise
        sys.exit(signal_exit_code())


def _report_unless_interrupted(error: "sys.UnraisableHookArgs") -> None:
    if signal_exit_code() is None:
        sys.__unraisablehook__(error)
