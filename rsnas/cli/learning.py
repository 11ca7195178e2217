"""Options that train and search share."""

from typing import Annotated

from typer import Option

from rsnas.cli import parsing
from rsnas.training.recipes import Preset

Recipe = Annotated[
    Preset,
    Option(
        help="quick suits minutes on a CPU; robust also learns coarser and hazy imagery; paper "
        "is the published one, for a GPU."
    ),
]
BatchSize = Annotated[
    int | None,
    Option(min=2, max=4096, metavar="N", help="Crops per step.  [default: the recipe's]"),
]
CropSize = Annotated[
    int | None,
    Option(
        min=32,
        max=2048,
        metavar="PIXELS",
        help="Side of a crop, or of a classifier's input; a multiple of 32.",
    ),
]
LearningRate = Annotated[
    float | None, Option(parser=parsing.positive, metavar="RATE", help="At its peak.")
]
Resume = Annotated[
    bool, Option("--resume", help="Continue a stopped run. One that has finished is skipped.")
]
