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
_BRIGHT_CLOUD_AREA = 64  # a brighter one must still be larger than a house
_SMALL_CLOUD_AREA = 16
# A cloud fades out over this many blocks.
_CLOUD_MARGIN = 8
# Small clouds are this many times as bright as the land's highlights, and their edges have at most
# this fraction of the sharpness of the land's. Those of roofs have about as much as the land's.
_MIN_SMALL_CLOUD_BRIGHTNESS = 1.5
_MAX_CLOUD_SHARPNESS = 0.45


def find_ground(
    pixels: NDArray[Any], valid: NDArray[np.bool_], *, keep_cloud: bool = False
) -> NDArray[np.bool_]:
    """Return the valid pixels that are neither cloud, snow nor fill; all if none would be left.

    Args:
        pixels: Shape (bands, height, width).
        valid: Shape (height, width), as is the result.
        keep_cloud: Keep cloud and snow that are not saturated, which saves most of the time.
    """
    if not valid.any():
        return valid
    ground = valid & ~_find_clipped(pixels, valid)
    if not ground.any():
        return valid
    if keep_cloud or min(valid.shape) < BLOCK_SIZE:
        return ground
    brightness = pixels.mean(axis=0, dtype=np.float32)
    ground &= ~_find_small_clouds(brightness, ground)
    clear = ground & ~_find_cloud(brightness, valid, unclipped=ground)
    return clear if clear.any() else ground


def fine_detail(plane: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the size of the detail at the scale of pixels, of which a soft edge has none."""
    return _detail(plane - cv2.blur(plane, (3, 3)))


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


def _find_small_clouds(
    brightness: NDArray[np.float32], ground: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return clouds that may be as small as roofs, with a margin. Their soft edges tell them."""
    nothing = np.zeros(ground.shape, bool)
    blocks = block_means(brightness)
    is_ground = block_means(ground) == 1
    if not is_ground.any():
        return nothing
    midway = np.percentile(blocks[is_ground], (25, 99)).mean()
    is_bright = is_ground & (blocks > midway)
    if not is_bright.any():
        return nothing
    is_land = _away_from(is_bright, is_ground)
    highlights = np.percentile(blocks[is_land], 98)
    if np.median(blocks[is_bright]) < _MIN_SMALL_CLOUD_BRIGHTNESS * highlights:
        return nothing

    square = np.ones((3, 3), np.uint8)
    bright = (brightness > midway).view(np.uint8)
    inner = cv2.erode(ground.view(np.uint8), square, iterations=2) > 0
    edge = inner & (cv2.morphologyEx(bright, cv2.MORPH_GRADIENT, square) > 0)
    land = _to_pixels(is_land, ground.shape) & (bright == 0)
    # Sharpness is the fine detail for a given step in brightness.
    detail = fine_detail(brightness)
    steps = cv2.morphologyEx(brightness, cv2.MORPH_GRADIENT, square)
    edge_sharpness, land_sharpness = (
        detail[part].sum() / (steps[part].sum() or np.nan) for part in (edge, land & inner)
    )
    return ~land if edge_sharpness < _MAX_CLOUD_SHARPNESS * land_sharpness else nothing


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
    rest = _away_from(_large_regions(is_suspect, _SMALL_CLOUD_AREA), is_unclipped)
    if not rest.any():
        return nothing
    highlights = np.percentile(blocks[rest], 98)
    limit = _MIN_CLOUD_BRIGHTNESS * highlights
    is_bright = is_valid & (blocks > limit)
    if not is_bright.any() or not _is_cloud(is_bright, blocks / highlights, roughness):
        return nothing
    # A cloud thins out until it is no brighter than the land.
    cloud = _large_regions(is_smooth & (blocks > highlights), _SMALL_CLOUD_AREA)
    return ~_to_pixels(_away_from(cloud, is_unclipped), valid.shape) | (brightness > limit)


def _is_cloud(is_bright: NDArray[np.bool_], levels: NDArray[Any], roughness: NDArray[Any]) -> bool:
    """Return whether the bright blocks are cloud, and no town. Highlights have a level of 1."""
    median_roughness = np.median(roughness[is_bright])
    if np.percentile(levels[is_bright], 75) > _MAX_ROOF_BRIGHTNESS:
        is_wide = _large_regions(is_bright, _BRIGHT_CLOUD_AREA).any()
        return bool(is_wide and median_roughness < _MAX_CLOUD_ROUGHNESS)
    large = _large_regions(is_bright & (roughness < _MAX_CLOUD_ROUGHNESS), _LARGE_CLOUD_AREA)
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


def _large_regions(mask: NDArray[np.bool_], min_area: int) -> NDArray[np.bool_]:
    """Return the connected regions of at least `min_area` blocks."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return mask & np.asarray(stats[:, cv2.CC_STAT_AREA] >= min_area)[np.asarray(labels, np.int32)]


def _away_from(cloud: NDArray[np.bool_], ground: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the blocks of ground beyond a margin around cloud.

    Where clouds crowd, the margin shrinks so that half of the ground between them is left.
    """
    between = ground & ~cloud
    if not between.any():
        return between
    distances = cv2.distanceTransform((~cloud).view(np.uint8), cv2.DIST_C, 3)
    return between & (distances >= np.median(distances[between].clip(max=_CLOUD_MARGIN + 1)))


def _to_pixels(blocks: NDArray[np.bool_], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    return cv2.resize(blocks.view(np.uint8), shape[::-1], interpolation=cv2.INTER_NEAREST) > 0


def _detail(plane: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.abs(plane - cv2.blur(plane, (3, 3)))
