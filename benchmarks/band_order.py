"""Count how often the order of four bands is inferred rightly, wrongly or not at all.

The colours are those of real tiles. Their near infrared is simulated: it follows red and green,
and is brighter where the ground is green. So this measures mainly how well red is told from blue.
"""

from collections import Counter

import numpy as np

from benchmarks.common import argument_parser, data_folder
from rsnas.imagery.band_order import BGRN, NRGB, RGBN, infer_band_order
from rsnas.imagery.open import open_scene, scenes_in

# Each with its pixel size in metres. The weights and limits were chosen on the first five.
FOLDERS = {
    "buildings/cities": 0.3,
    "buildings/accra": 0.3,
    "buildings/boston": 1,
    "buildings/desert": 1,
    "landcover/gid5/train": 4,
    "landcover/gid5/test": 4,
    "buildings/christchurch/test": 0.3,
    "buildings/xbd": 0.5,
}
TILES_PER_FOLDER = 50


def main() -> None:
    """Print a Markdown table, whose cells are right / refused / wrong."""
    argument_parser(__doc__).parse_args()
    data = data_folder()
    print("| Tiles | RGB, NIR | BGR, NIR | NIR, RGB |\n|---|---|---|---|")
    for folder, pixel_size in FOLDERS.items():
        images = scenes_in(data / folder / "images")
        counts = {order: Counter[str]() for order in (RGBN, BGRN, NRGB)}
        for image in images[:: 1 + len(images) // (TILES_PER_FOLDER + 1)]:
            with open_scene(image) as scene:
                red, green, blue = scene.sample().astype(np.float32)
            nir = 40 + 0.3 * (red + green) + 4 * (2 * green - red - blue).clip(0)
            bands = {"red": red, "green": green, "blue": blue, "nir": nir.clip(0, 255)}
            for order, count in counts.items():
                found = infer_band_order(np.stack([bands[name] for name in order]), pixel_size)
                count["right" if found == order else "wrong" if found else "refused"] += 1
        cells = (f"{c['right']} / {c['refused']} / {c['wrong']}" for c in counts.values())
        print(f"| `{folder}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
