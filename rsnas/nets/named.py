"""Architectures that have a name."""

from pathlib import Path

from rsnas.errors import RsnasError
from rsnas.nets.genotype import Genotype, Stage

STARTER = Genotype(
    origin="starter",
    stages=(Stage(width=16, cells=2), Stage(width=32, cells=2)),
    normal=(
        "2 = conv_3x3(0) + conv_3x3(1)",
        "3 = skip_connect(1) + conv_3x3(2)",
        "4 = skip_connect(2) + conv_3x3(3)",
        "5 = skip_connect(3) + conv_3x3(4)",
    ),
    reduction=(
        "2 = conv_3x3(0) + conv_3x3(1)",
        "3 = conv_3x3(1) + conv_3x3(2)",
        "4 = skip_connect(2) + conv_3x3(3)",
        "5 = skip_connect(3) + conv_3x3(4)",
    ),
)
NAMED = {"starter": STARTER}
DEFAULT_ARCHITECTURE = "starter"
BEST_NAME = "best.json"  # the winner, in a search folder


def find_architecture(name: str | Path) -> Genotype:
    """An architecture by its name, or from a genotype file or the search folder that holds one."""
    if name in NAMED:
        return NAMED[str(name)]
    path = Path(name)
    if not path.exists():
        raise RsnasError(
            f"{name}: no such architecture or file; give {', '.join(NAMED)} or a genotype file"
        )
    return Genotype.load(path / BEST_NAME if path.is_dir() else path)
