"""Compare the errors removed by correcting the 20 buildings of highest `review` and 20 at random.

Correcting a building replaces it with the true buildings that it overlaps more than any other
predicted building does. That removes

* `area`: its area off all true buildings, and their area that no prediction covers;
* `objects`: itself if it is a false positive, and those of them that are false negatives.

`false_positives` counts only the first of those two. Each figure is a ratio to the exact mean of a
random choice. `place` takes 20 of the whole place, and `per_200` takes 20 of every 200 buildings,
which is a harder test and a steadier figure. The formula was chosen on Kharkiv and on training
places, and not on these.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import geopandas
import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from benchmarks.common import argument_parser, data_folder
from rsnas import api
from rsnas.evaluation.objects import match_polygons

# The images, the labels and the pixel size in metres of each place.
_PLACES = {
    "christchurch": (
        "buildings/christchurch/test/images",
        "buildings/christchurch/test/labels",
        0.3,
    ),
    "mexico": ("change/mexico/before", "change/mexico/buildings", 1.0),
    "xbd": ("buildings/xbd/images", "buildings/xbd/labels", 0.5),
}
_ERRORS = ["area", "objects", "false_positives"]
_CORRECTED = 20
_GROUP_SIZE = 200
# A true building that is covered less than this is simply missed, and no correction finds it.
_MIN_COVER = 0.1


def main() -> None:
    """Print a line for each place, ranked by `review` and, for comparison, by confidence."""
    parser = argument_parser(__doc__)
    parser.add_argument("model", nargs="?", default="buildings", help="an ONNX file or a name")
    model = parser.parse_args().model
    for place, (images, labels, resolution) in _PLACES.items():
        with tempfile.TemporaryDirectory() as folder:
            found = api.segment(
                data_folder() / images, Path(folder, "found"), model=model, resolution=resolution
            )
            true = api.polygonize(
                data_folder() / labels, Path(folder, "true"), shape="raw", resolution=resolution
            )
            tiles = [
                _errors(read_layer(one), read_layer(other).geometry.to_numpy())
                for one, other in zip(found, true, strict=True)
            ]
        buildings = pd.concat(tiles, ignore_index=True)
        for ranking in ("review", "doubt"):
            figures = {
                "place": _gain(buildings, ranking, groups=1),
                "per_200": _gain(buildings, ranking, groups=max(len(buildings) // _GROUP_SIZE, 1)),
            }
            print(
                json.dumps({"imagery": place, "buildings": len(buildings), "by": ranking} | figures)
            )


def read_layer(record: dict[str, Any]) -> geopandas.GeoDataFrame:
    """Read the polygons that a record names."""
    return geopandas.read_file(record["vectors"], layer=0)


def _errors(layer: geopandas.GeoDataFrame, truth: NDArray[np.object_]) -> pd.DataFrame:
    """Return the scores of each predicted building, and the errors that correcting it removes."""
    predicted = layer.geometry.to_numpy()
    count = len(predicted)
    matches = match_polygons(truth, predicted)
    row, true_row = shapely.STRtree(truth).query(predicted, "intersects")
    overlap = shapely.area(shapely.intersection(predicted[row], truth[true_row]))
    covered = np.bincount(true_row, overlap, len(truth))
    order = np.argsort(-overlap)
    largest = order[np.unique(true_row[order], return_index=True)[1]]
    largest = largest[(covered >= _MIN_COVER * shapely.area(truth))[true_row[largest]]]
    owner, owned = row[largest], true_row[largest]

    false_area = shapely.area(predicted) - np.bincount(row, overlap, count)
    missed_area = np.bincount(owner, (shapely.area(truth) - covered)[owned], count)
    is_false = np.isin(np.arange(count), matches.false_positives)
    missed = np.bincount(owner, np.isin(owned, matches.false_negatives), count)
    return pd.DataFrame(
        {
            "review": layer.review.astype(float),
            "doubt": 1 - layer.confidence.astype(float),
            "area": false_area + missed_area,
            "objects": is_false + missed,
            "false_positives": is_false,
        }
    )


def _gain(buildings: pd.DataFrame, ranking: str, groups: int) -> dict[str, float]:
    group = np.arange(len(buildings)) * groups // len(buildings)
    chosen = buildings.assign(group=group).sort_values(ranking).groupby("group").tail(_CORRECTED)
    return (chosen[_ERRORS].mean() / buildings[_ERRORS].mean()).round(2).to_dict()


if __name__ == "__main__":
    main()
