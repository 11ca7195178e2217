"""The models that come with the package, and what was measured of them.

`rsnas info` prints this list, and `make docs` copies it into the manual. `docs/benchmarks.md` has
the commands that measure the figures.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class BundledModel(NamedTuple):
    """A model that a name can stand for.

    Attributes:
        name: The stem of its file.
        use: What it is for.
        imagery: The imagery that it suits.
        metric: What `scores` measure.
        scores: The metric on imagery that it was not trained on, by dataset.
        latency: The milliseconds that the net takes on one core for each `unit`.
        unit: `Mpx` for a segmenter, and `image` for a classifier.
    """

    name: str
    use: str
    imagery: str
    metric: str
    scores: Mapping[str, float]
    latency: float
    unit: str

    @property
    def path(self) -> Path:
        """The ONNX file."""
        return Path(__file__).with_name(f"{self.name}.onnx")


BUILDINGS = BundledModel(
    name="buildings",
    use="Building footprints, quickly; the default of segment",
    imagery="RGB or panchromatic imagery of 1 m or finer",
    metric="IoU",
    scores={"aerial 0.3 m": 0.734, "satellite 0.5 m": 0.535, "satellite 1 m": 0.585},
    latency=14.3,
    unit="Mpx",
)
BUILDINGS_LARGE = BundledModel(
    name="buildings-large",
    use="Building footprints, most accurately",
    imagery=BUILDINGS.imagery,
    metric=BUILDINGS.metric,
    scores={"aerial 0.3 m": 0.846, "satellite 0.5 m": 0.651, "satellite 1 m": 0.633},
    latency=426,
    unit="Mpx",
)
SCENES = BundledModel(
    name="scenes",
    use="Ten classes of land use; the default of classify",
    imagery="10 m RGB imagery from Sentinel-2",
    metric="accuracy",
    scores={"EuroSAT": 0.9805},
    latency=0.27,
    unit="image",
)
BUNDLED = (BUILDINGS, BUILDINGS_LARGE, SCENES)
