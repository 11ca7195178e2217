"""QGIS styles (QML), which a GeoPackage carries so that its layer opens ready to be read."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from rsnas.imagery.render import Rgb

_LINE_MILLIMETERS = 0.4
# A dark line under the coloured one sets it off from a roof of the same colour.
_CASING_MILLIMETERS = 0.8
_CASING_COLOR = "0,0,0,190"
_FILL_ALPHA = 150


class Interval(NamedTuple):
    """One class of a graduated style: the values over `low` and up to `high`."""

    low: float
    high: float
    label: str
    color: Rgb


def categorized_style(
    field: str, colors: Mapping[str, Rgb], *, null_label: str | None = None, filled: bool = False
) -> str:
    """Return a style with a colour for each value of a text field.

    Args:
        field: The field's name.
        colors: The colour of each value, in the order of the legend.
        null_label: The key in `colors` that stands for null, and for any value that is not listed.
        filled: Whether polygons get a translucent fill, and not an outline.
    """
    renderer = Element("renderer-v2", type="categorizedSymbol", attr=field)
    categories = SubElement(renderer, "categories")
    for index, label in enumerate(colors):
        value = "" if label == null_label else label
        SubElement(categories, "category", value=value, label=label, symbol=str(index))
    return _to_qml(renderer, list(colors.values()), filled=filled)


def graduated_style(field: str, intervals: Sequence[Interval], *, filled: bool = False) -> str:
    """Return a style with a colour for each interval of a numeric field.

    Args:
        field: The field's name.
        intervals: The intervals, in ascending order. The first includes its low end.
        filled: Whether polygons get a translucent fill, and not an outline.
    """
    renderer = Element("renderer-v2", type="graduatedSymbol", attr=field)
    ranges = SubElement(renderer, "ranges")
    for index, (low, high, label, _) in enumerate(intervals):
        SubElement(ranges, "range", lower=str(low), upper=str(high), label=label, symbol=str(index))
    return _to_qml(renderer, [interval.color for interval in intervals], filled=filled)


def _to_qml(renderer: Element, colors: Sequence[Rgb], *, filled: bool) -> str:
    # With symbol levels, all casings are drawn first, so that none covers a neighbour's line.
    renderer.set("symbollevels", "1")
    symbols = SubElement(renderer, "symbols")
    for index, (red, green, blue) in enumerate(colors):
        symbol = SubElement(symbols, "symbol", name=str(index), type="fill", alpha="1")
        rgb = f"{red},{green},{blue}"
        if filled:
            _add_layer(symbol, 0, "SimpleFill", color=f"{rgb},{_FILL_ALPHA}", outline_width=0)
            continue
        _add_layer(
            symbol, 0, "SimpleLine", line_color=_CASING_COLOR, line_width=_CASING_MILLIMETERS
        )
        _add_layer(
            symbol, index + 1, "SimpleLine", line_color=f"{rgb},255", line_width=_LINE_MILLIMETERS
        )
    document = Element("qgis", version="3.22.0", styleCategories="Symbology")
    document.append(renderer)
    return tostring(document, encoding="unicode")


def _add_layer(symbol: Element, level: int, kind: str, **properties: object) -> None:
    layer = SubElement(symbol, "layer", {"class": kind, "pass": str(level), "enabled": "1"})
    options = SubElement(layer, "Option", type="Map")
    for name, value in properties.items():
        SubElement(options, "Option", name=name, value=str(value), type="QString")
