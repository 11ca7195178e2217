"""Tell the ground in a sample of imagery from the cloud, snow and fill that would spoil a stretch.

The sensor and its units are unknown, so the rule is relative: cloud and snow are smooth, and much
brighter than the land, which has texture. The mask serves statistics only, and errs on the side of
leaving ground out.
"""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

# The largest values of sensors of 8 to 16 bits, and of reflectance.
WHITE_LEVELS = (1, *(2**bits - 1 for bits in range(8, 17)))

# Brightness is averaged over blocks of this side, which removes most of a sensor's noise.
BLOCK_SIZE = 4
_MEDIAN_SIZE = 5
# A block is textured if it has this fraction of the texture at the 90th percentile.
_TEXTURED_FRACTION = 0.4
# Where the land is blurred or hazy, it counts as having this much texture for its brightness.
_MIN_LAND_TEXTURE = 0.004
# Roughness is texture for brightness, relative to the land's. These bound that of a block of cloud,
# and the median of all that is bright. A town among forests exceeds the second.
_MAX_CLOUD_ROUGHNESS = 0.5
_MAX_MEDIAN_ROUGHNESS = 0.3
# Multiples of the land's highlights: the least for cloud, and what is too bright for roofs.
_MIN_CLOUD_BRIGHTNESS = 1.35
_MAX_ROOF_BRIGHTNESS = 3
# In blocks. A cloud that is no brighter than roofs can be must be larger than they are.
_LARGE_CLOUD_AREA = 512
_SMALL_CLOUD_AREA = 16
# A cloud fades out over this many blocks.
_CLOUD_MARGIN = 8


def find_ground(pixels: NDArray[Any], valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the valid pixels that are neither cloud, snow nor fill; all if none would be left.

    Args:
        pixels: Shape (bands, height, width).
        valid: Shape (height, width), as is the result.
    """
    if not valid.any():
        return valid
    ground = valid & ~_find_clipped(pixels, valid)
    # In 8 bits, cloud is no brighter than sand or roofs, and spoils nothing.
    if pixels.dtype != np.uint8 and min(valid.shape) >= BLOCK_SIZE:
        ground &= ~_find_cloud(pixels.mean(axis=0, dtype=np.float32), valid, unclipped=ground)
    return ground if ground.any() else valid


def block_means(plane: NDArray[Any]) -> NDArray[np.float32]:
    """Average a plane over small square blocks. A remainder at its far edges is left out."""
    height, width = (side // BLOCK_SIZE for side in plane.shape)
    whole = plane[: height * BLOCK_SIZE, : width * BLOCK_SIZE].astype(np.float32, copy=False)
    return np.asarray(cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA), np.float32)


def _find_clipped(pixels: NDArray[Any], valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the pixels that are black in every band, or at the sensor's limit in every band."""
    darkest, brightest = pixels.min(axis=0), pixels.max(axis=0)
    low, high = darkest[valid].min(), brightest[valid].max()
    is_black = (brightest == low) & (low <= 0)
    is_white = (darkest == high) & (high.item() in WHITE_LEVELS)
    return is_black | is_white


def _find_cloud(
    brightness: NDArray[np.float32], valid: NDArray[np.bool_], unclipped: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return the pixels of cloud and snow, with a margin around them."""
    nothing = np.zeros(valid.shape, bool)
    blocks = block_means(brightness)
    is_valid = (block_means(valid) == 1) & (blocks > 0)
    is_unclipped = is_valid & (block_means(unclipped) == 1)
    if not is_unclipped.any():
        return nothing
    # Noise has no detail at the scale of blocks, and a cloud's edge has none at that of pixels.
    # A local median ignores one sharp edge.
    details = (_detail(blocks), block_means(_detail(brightness)))
    texture = np.minimum(*(cv2.medianBlur(detail, _MEDIAN_SIZE) for detail in details))
    land_level, land_texture = _measure_land(blocks[is_unclipped], texture[is_unclipped])
    roughness = texture / (max(land_texture, _MIN_LAND_TEXTURE) * np.where(is_valid, blocks, 1))
    is_smooth = is_valid & (roughness < _MAX_CLOUD_ROUGHNESS)

    # Bright fields are suspect at first too. They are cleared if the rest has highlights like them.
    midway = math.sqrt(land_level * np.percentile(blocks[is_valid], 99))
    is_suspect = is_smooth & (blocks > max(midway, _MIN_CLOUD_BRIGHTNESS * land_level))
    rest = is_unclipped & ~_grow_regions(is_suspect, _SMALL_CLOUD_AREA)
    if not rest.any():
        return nothing
    highlights = np.percentile(blocks[rest], 98)
    limit = _MIN_CLOUD_BRIGHTNESS * highlights
    is_bright = is_valid & (blocks > limit)
    if not is_bright.any() or not _is_cloud(is_bright, blocks / highlights, roughness):
        return nothing
    # A cloud thins out until it is no brighter than the land.
    cloud = _grow_regions(is_smooth & (blocks > highlights), _SMALL_CLOUD_AREA).view(np.uint8)
    in_pixels = cv2.resize(cloud, valid.shape[::-1], interpolation=cv2.INTER_NEAREST)
    return (in_pixels > 0) | (brightness > limit)


def _is_cloud(is_bright: NDArray[np.bool_], levels: NDArray[Any], roughness: NDArray[Any]) -> bool:
    """Return whether the bright blocks are cloud, and no town. Highlights have a level of 1."""
    median_roughness = np.median(roughness[is_bright])
    if np.percentile(levels[is_bright], 75) > _MAX_ROOF_BRIGHTNESS:
        return bool(median_roughness < _MAX_CLOUD_ROUGHNESS)
    large = _grow_regions(is_bright & (roughness < _MAX_CLOUD_ROUGHNESS), _LARGE_CLOUD_AREA)
    return bool(large.any() and median_roughness < _MAX_MEDIAN_ROUGHNESS)


def _measure_land(levels: NDArray[Any], textures: NDArray[Any]) -> tuple[float, float]:
    """Return the brightness of typical land, and its texture relative to that, from all blocks."""
    # The texture of water is noise, which grows as the square root of the brightness.
    signal_to_noise = textures / np.sqrt(levels)
    is_textured = signal_to_noise >= _TEXTURED_FRACTION * np.percentile(signal_to_noise, 90)
    level = np.median(levels[is_textured])
    # Whatever the clouds add is bright, so the darker half is land.
    is_land = is_textured & (levels <= level)
    return float(level), float(np.median(textures[is_land] / levels[is_land]))


def _grow_regions(mask: NDArray[np.bool_], min_area: int) -> NDArray[np.bool_]:
    """Return the connected regions of at least `min_area` blocks, each with a cloud's margin."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    large = mask & np.asarray(stats[:, cv2.CC_STAT_AREA] >= min_area)[np.asarray(labels, np.int32)]
    kernel = np.ones((2 * _CLOUD_MARGIN + 1,) * 2, np.uint8)
    return cv2.dilate(large.view(np.uint8), kernel).astype(bool)


def _detail(plane: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.abs(plane - cv2.blur(plane, (3, 3)))
