"""Name a raster's bands from the descriptions that other tools give them."""

import re
from functools import lru_cache

BAND_NAMES = ("red", "green", "blue", "nir", "pan", "coastal", "rededge", "swir1", "swir2")

_LETTERS = {"r": "red", "g": "green", "b": "blue", "n": "nir"}
# What a description may hold, as in "Band 1 (Blue)". The longer phrases come first.
_PHRASES = {
    "red ?edge": "rededge",
    "coastal( blue| aerosol)?": "coastal",
    "near ?(infra ?red|ir)( ?1)?|nir ?1?": "nir",
    "swir ?1": "swir1",
    "swir ?2": "swir2",
    "infra red": None,
    "pan(chromatic)?": "pan",
    **{color: color for color in ("red", "green", "blue")},
}
# Sentinel-2 and Landsat 8 number their bands from 2 for blue, as in "B04" and "SR_B4".
_BAND_NUMBER = re.compile(r"(?:SR_)?B0?(\d+)")
_NUMBERED_BANDS = {2: "blue", 3: "green", 4: "red"}
_SENTINEL_NIR = 8


@lru_cache(maxsize=1024)  # `classify` opens thousands of images a second
def band_name(text: str | None) -> str | None:
    """Return the one of `BAND_NAMES` that a description such as "R" or "NIR" means, if any."""
    words = " ".join(re.findall(r"[a-z]+|\d+", (text or "").lower()))
    if words in _LETTERS:
        return _LETTERS[words]
    names = []
    for phrase, name in _PHRASES.items():
        words, count = re.subn(rf"\b({phrase})\b", "", words)
        if count:
            names.append(name)
    return names[0] if len(names) == 1 else None


def names_from_descriptions(descriptions: list[str]) -> tuple[str | None, ...] | None:
    """Return the name of each band, as far as it has one; None if the descriptions name none."""
    names = tuple(map(band_name, descriptions))
    # Some tools describe every band by its file's name, which may hold a colour.
    if any(names) and (len(names) == 1 or len(set(names)) > 1):
        return names
    return _names_from_numbers(descriptions)


def _names_from_numbers(descriptions: list[str]) -> tuple[str | None, ...] | None:
    """Name the bands of Sentinel-2 or Landsat 8; None if they may be another sensor's."""
    numbers = [
        int(match[1]) if (match := _BAND_NUMBER.fullmatch(text)) else 0 for text in descriptions
    ]
    # Many sensors count from 1 for blue, but only Sentinel-2 has a band 8A.
    if not set(numbers) >= _NUMBERED_BANDS.keys() or (1 in numbers and "B8A" not in descriptions):
        return None
    names = _NUMBERED_BANDS | {_SENTINEL_NIR: "nir"}
    return tuple(map(names.get, numbers))
