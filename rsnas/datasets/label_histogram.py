"""The codes of a set of label images: which are ignored, which are blends, and which a mask."""

from collections import Counter
from dataclasses import dataclass, field

from rsnas.datasets.label_raster import COLOR_FLAG, NAN_CODE, LabelRaster, brightness

# The ignore values of training libraries, and the usual nodata values of wider types.
_IGNORE_VALUES = {-1, -100, -128, -999, -9999, -(2**15), -(2**31), 2**16 - 1, 2**31 - 1, 2**32 - 1}
# These are ignore values beside class indices, but may be classes beside other values.
_HIGH_IGNORE_VALUES = {250, 254, 999, 9999}
_WHITES = {255, 2**16 - 1}
# A code with a smaller fraction of solid pixels than this lies only along edges.
_MAX_BLEND_SOLID_FRACTION = 0.2
# Fewer such codes than this may well be classes of thin things, such as roads.
_MIN_BLENDS = 8
# Below this, the values between background and foreground are more likely class indices.
_MIN_SMOOTHED_LEVEL = 64
# A mask that was saved as JPEG has many greys, but nearly all are near 0 or 255.
_LOSSY_MASK_MIN_GRAYS = 9
_LOSSY_MASK_MARGIN = 32
_LOSSY_MASK_MAX_MIDTONE_FRACTION = 0.1


@dataclass
class Histogram:
    """The codes of all the label images that do not name their own classes.

    Attributes:
        counts: The number of pixels with each code.
        solid_counts: The number of those that share their code with a block of 2 x 2.
        nodata: The codes that some image tags as nodata.
        has_1_with_255: Whether some one image holds both.
    """

    counts: Counter[int] = field(default_factory=Counter)
    solid_counts: Counter[int] = field(default_factory=Counter)
    nodata: set[int] = field(default_factory=lambda: {NAN_CODE})
    has_1_with_255: bool = False

    def add(self, raster: LabelRaster) -> None:
        """Count one image."""
        counts, solid_counts = raster.count_codes()
        self.counts += counts
        self.solid_counts += solid_counts
        if 1 in counts and 255 in counts:
            self.has_1_with_255 = True
        if raster.nodata is not None:
            self.nodata.add(raster.nodata)

    @property
    def has_colors(self) -> bool:
        """Whether some pixel is not grey."""
        return any(code >= COLOR_FLAG for code in self.counts)

    @property
    def ignored(self) -> set[int]:
        """The codes other than 255 that mark unlabelled pixels, by a tag or by convention."""
        ignored = self.nodata | _IGNORE_VALUES
        others = self.counts.keys() - ignored - _HIGH_IGNORE_VALUES - {255}
        are_indices = len(others) > 1 and max(others) <= 2 * len(others) < 250
        return ignored | _HIGH_IGNORE_VALUES if are_indices else ignored

    @property
    def blends(self) -> set[int]:
        """The codes that smoothing the edges between classes has made, if it was done."""
        thin = {code for code in self.counts if not self.is_solid({code})}
        solid_count = len(self.counts) - len(thin)
        return thin if 2 <= solid_count <= len(thin) / 2 and len(thin) >= _MIN_BLENDS else set()

    def is_solid(self, codes: set[int]) -> bool:
        """Return whether some codes, taken together, fill areas and do not only line edges."""
        solid = sum(self.solid_counts[code] for code in codes)
        return solid >= _MAX_BLEND_SOLID_FRACTION * sum(self.counts[code] for code in codes)


def binary_mask_table(histogram: Histogram) -> dict[int, int] | None:
    """Return the table of labels that show one class on a background, and None for any others."""
    codes = set(histogram.counts)
    ignored = histogram.ignored
    if len(codes) < 2 or (len(codes) == 2 and 0 in codes):
        # Here white is the class, even if 255 is tagged as nodata.
        whites = _WHITES - (histogram.nodata - {255})
        foreground = codes - {0} - (ignored - whites)
        return {0: 0} | dict.fromkeys(foreground, 1)
    if len(codes) == 2 and codes & ignored:
        # Nodata is the background.
        return {code: int(code not in ignored) for code in codes}
    if table := _smoothed_mask_table(histogram):
        return table
    foreground = codes - {0} - ignored
    if 0 in codes and len(foreground) == 1:
        return {0: 0, foreground.pop(): 1}
    if 0 in codes and foreground == {1, 255}:
        # If no one image holds both 1 and 255, the masks were simply saved in two ways.
        return {0: 0, 1: 1} if histogram.has_1_with_255 else {0: 0, 1: 1, 255: 1}
    if _is_lossy_mask(histogram.counts):
        return {code: int(code > 127) for code in range(256)}
    return None


def _smoothed_mask_table(histogram: Histogram) -> dict[int, int] | None:
    """Threshold a mask that was anti-aliased, resized or blurred, at half of its foreground."""
    # A tag of 0 or 255 as nodata only makes one side of a mask transparent.
    codes = {code for code in histogram.counts if code >= 0} - (histogram.nodata - {0, 255})
    if 0 not in codes or len(codes) < 4:
        return None
    foreground = max(codes - {0}, key=lambda code: histogram.solid_counts[code])
    level = brightness(foreground)
    between = codes - {0, foreground}
    midtones = [code for code in between if level / 8 < brightness(code) < level * 7 / 8]
    is_smoothed = (
        level >= _MIN_SMOOTHED_LEVEL
        and len(midtones) >= 2
        and (len(between) >= _MIN_BLENDS or foreground in _WHITES)
        and histogram.is_solid({foreground})
        and not histogram.is_solid(between)
        and not _has_other_class(histogram, between, foreground)
    )
    return {code: int(brightness(code) > level / 2) for code in codes} if is_smoothed else None


def _has_other_class(histogram: Histogram, codes: set[int], foreground: int) -> bool:
    """Return whether one of `codes` fills areas of its own, even if they are small."""
    margin = brightness(foreground) / 16
    # The flat tails of a blur are solid too.
    return any(
        histogram.solid_counts[code] > histogram.counts[code] / 2
        for code in codes
        if code >= COLOR_FLAG or margin < code < brightness(foreground) - margin
    )


def _is_lossy_mask(counts: Counter[int]) -> bool:
    """Return whether a histogram is that of a 0/255 mask after JPEG compression."""
    if len(counts) < _LOSSY_MASK_MIN_GRAYS or min(counts) < 0 or max(counts) != 255:
        return False
    if 1 not in counts or 254 not in counts:
        return False
    dark = sum(count for code, count in counts.items() if code < _LOSSY_MASK_MARGIN)
    bright = sum(count for code, count in counts.items() if code > 255 - _LOSSY_MASK_MARGIN)
    midtones = counts.total() - dark - bright
    # Instance IDs on a wide background are also mostly dark, but have few bright pixels.
    return midtones < min(_LOSSY_MASK_MAX_MIDTONE_FRACTION * counts.total(), bright)
