"""The rsnas command. Commands import their workflow when run, so that help is instant."""

import sys
from typing import Annotated

import typer

from rsnas import __version__
from rsnas.cli import classify, evaluate, export, info, search, segment, tile, train
from rsnas.utils.signals import install_signal_handlers, signal_exit_code

app = typer.Typer(
    help="Find, train and run very small nets that turn imagery into masks and footprints.\n\n"
    "Example: rsnas segment town.tif -o out/",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    tile.tile,
    search.search,
    train.train,
    export.export,
    segment.segment,
    classify.classify,
    evaluate.evaluate,
    info.info,
):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"rsnas {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    install_signal_handlers()
    # A stop that lands in a library's import or finaliser comes out as some other error.
    sys.unraisablehook = lambda fault: None if signal_exit_code() else sys.__unraisablehook__(fault)
    try:
        app(prog_name="rsnas")
    except BaseException:
        if signal_exit_code() is None:
            raise
        sys.exit(signal_exit_code())
