"""Build small rasters, vector files, datasets and ONNX models with known contents."""

import geopandas
import numpy as np
import onnx
import rasterio
import shapely
from affine import Affine
from onnx import helper, numpy_helper

from rsnas.card import BUILDING_CLASSES, ImagerySpec, ModelCard, ValueRange, output_names

UTM = "EPSG:32633"
LEFT, TOP = 500_000, 5_000_000
RGB = ("red", "green", "blue")


def north_up(pixel=0.5, left=LEFT, top=TOP):
    """Return the transform of a north-up raster with square pixels of `pixel` metres."""
    return Affine(pixel, 0, left, 0, -pixel, top)


def write_raster(path, pixels, crs=UTM, transform=None, names=None, mask=None, **profile):
    """Write pixels of shape (bands, height, width) or (height, width), and return the path.

    The suffix gives the format. With `crs=None` the file has no georeferencing. `names` are the
    band descriptions, and `mask` is true where the pixels are valid.
    """
    if pixels.ndim == 2:
        pixels = pixels[None]
    if crs:
        profile |= {"crs": crs, "transform": transform or north_up()}
    count, height, width = pixels.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(
        path, "w", width=width, height=height, count=count, dtype=pixels.dtype, **profile
    ) as raster:
        raster.write(pixels)
        if names:
            raster.descriptions = names
        if mask is not None:
            raster.write_mask(mask)
    return path


def read_band(path, band=1):
    """Read one band, counted from 1."""
    with rasterio.open(path) as raster:
        return raster.read(band)


def ground_box(left, top, right, bottom, pixel=0.5):
    """Return, in map coordinates, a box that is given in the pixels of `north_up`."""
    west, south = north_up(pixel) @ (left, bottom)
    east, north = north_up(pixel) @ (right, top)
    return shapely.box(west, south, east, north)


def write_polygons(path, polygons, crs=UTM, to_crs=None, **fields):
    """Write polygons that are in `crs`, reprojected to `to_crs` if given, and return the path."""
    frame = geopandas.GeoDataFrame(fields, geometry=list(polygons), crs=crs)
    if to_crs:
        frame = frame.to_crs(to_crs)
    frame.to_file(path)
    return path


def draw_houses(height, width, boxes, outlines=False):
    """Return a uint8 image of shape (3, height, width) with a house on each box.

    Red marks a house and green its outline, which is how `stub_model` reads them.
    """
    pixels = np.full((3, height, width), 20, np.uint8)
    for left, top, right, bottom in boxes:
        pixels[0, top:bottom, left:right] = 220
        if outlines:
            pixels[1, top:bottom, left:right] = 220
            pixels[1, top + 2 : bottom - 2, left + 2 : right - 2] = 20
    return pixels


def street_plan(height, width, step=32):
    """Return (left, top, right, bottom) of houses of 20 by 16 pixels, in rows out to the edges."""
    return [
        (left, top, left + 20, top + 16)
        for top in range(6, height - 16, step)
        for left in range(6, width - 20, step)
    ]


def write_house_set(folder, count=6, side=128, bands=(0, 1, 2), labelled_share=1.0):
    """Write a dataset of `images/` and `labels/` without georeferencing, and return its folder.

    Only the houses in the top `labelled_share` of each image are labelled. The rest are background.
    """
    for index in range(count):
        pixels = np.roll(draw_houses(side, side, street_plan(side, side)), 5 * index, axis=2)
        pixels += np.random.default_rng(index).integers(0, 20, pixels.shape, np.uint8)
        labels = (pixels[0] > 120) & (np.arange(side) < labelled_share * side)[:, None]
        write_raster(folder / f"images/{index}.tif", pixels[list(bands)], None)
        write_raster(folder / f"labels/{index}.png", labels * np.uint8(255), None)
    return folder


def stub_model(path, edge=0, pooled=False, kind="buildings", classes=BUILDING_CLASSES, **fields):
    """Write an ONNX segmenter whose output k is whether band k is above 120, and return its path.

    Args:
        path: The file to write.
        edge: Predict 1 throughout this many outer pixels of the input, as a padding artefact.
        pooled: Threshold at the input's own mean, so that the output depends on the whole window.
        kind: The kind in the model card.
        classes: The classes in the model card.
        **fields: `values`, `pixel_size`, or other fields of the model card.
    """
    values = fields.pop("values", ValueRange(bits=8, low=(20,) * 3, high=(220,) * 3))
    imagery = ImagerySpec(bands=RGB, values=values, pixel_size=fields.pop("pixel_size", (0.4, 0.6)))
    outputs = output_names(kind, classes)
    card = ModelCard(
        kind=kind,
        classes=classes,
        imagery=imagery,
        mean=(20,) * 3,
        std=(1,) * 3,
        size_multiple=16,
        outputs=outputs,
        parameters=0,
        **{"halo": 16} | fields,
    )
    graph = _threshold_graph(len(outputs), edge=edge, pooled=pooled)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"rsnas": card.to_json()})
    onnx.save(model, path)
    return path


def _threshold_graph(output_count, *, edge, pooled):
    side = 2 * edge + 1
    constants = {
        "pick": np.eye(output_count, 3)[..., None, None],
        "level": 120,
        "zero": 0,
        "one": 1,
        "edge_gain": 1e5,
    }
    node = helper.make_node
    nodes = [
        node("Conv", ["image", "pick"], ["bands"]),
        node("GlobalAveragePool", ["bands"], ["mean"]),
        node("Sub", ["bands", "mean" if pooled else "level"], ["above"]),
        node("Mul", ["bands", "zero"], ["zeros"]),
        node("Add", ["zeros", "one"], ["ones"]),
        node(
            "AveragePool",
            ["ones"],
            ["inside"],
            kernel_shape=[side, side],
            pads=[edge] * 4,
            count_include_pad=1,
        ),
        node("Sub", ["one", "inside"], ["outside"]),
        node("Mul", ["outside", "edge_gain"], ["error"]),
        node("Add", ["above", "error"], ["logits"]),
        node("Sigmoid", ["logits"], ["probabilities"]),
    ]

    def tensor(name, channels):
        return helper.make_tensor_value_info(
            name, onnx.TensorProto.FLOAT, ["n", channels, "h", "w"]
        )

    weights = [numpy_helper.from_array(np.array(v, np.float32), k) for k, v in constants.items()]
    return helper.make_graph(
        nodes,
        "stub",
        inputs=[tensor("image", 3)],
        outputs=[tensor("probabilities", output_count)],
        initializer=weights,
    )
