"""The stem of each input's outputs, which tells apart inputs of one name in different folders."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rsnas.utils.paths import Source, Url, stem

# A URL's host and folders can hold these, and a file name on Windows cannot.
_NOT_IN_NAMES = re.compile(r'[\\:*"<>|]')


def output_stems(sources: Sequence[Source]) -> list[str]:
    """Return the stem of each input's outputs, which does not depend on the order of the inputs.

    It is the input's own, unless that is also the stem of an input in another folder. Then it
    starts with the folders that tell them apart, so `2023/ortho.tif` gives `2023_ortho`.
    """
    stems = list(map(_own_stem, sources))
    groups = defaultdict(list)
    for index, name in enumerate(stems):
        groups[name.casefold()].append(index)  # some file systems ignore case
    for indices in groups.values():
        if len(indices) == 1:
            continue
        folders = _distinct_endings([_folders(sources[index]) for index in indices])
        for index, names in zip(indices, folders, strict=True):
            stems[index] = "_".join([*names, stems[index]])
    return stems


def _own_stem(source: Source) -> str:
    try:
        return stem(source)
    except OSError:  # an impossible name, which fails in its turn
        return source.name


def _folders(source: Source) -> tuple[str, ...]:
    """Return the names of the folders above an input, from the drive or host down."""
    if isinstance(source, Url):
        names = str(source).split("/")[2:-1]
    else:
        path = Path(os.path.abspath(source))  # noqa: PTH100 (links keep the names that they have)
        names = [path.drive, *path.parent.parts[1:]]
    return tuple(_NOT_IN_NAMES.sub("", name) for name in names if name)


def _distinct_endings(paths: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Shorten paths to their fewest last parts that still differ, without their common start."""
    common = len(os.path.commonprefix(paths))  # noqa: RUF071 (tuples compare part by part)
    paths = [path[common:] for path in paths]
    length = 1
    while len({path[-length:] for path in paths}) < len(set(paths)):
        length += 1
    return [path[-length:] for path in paths]
