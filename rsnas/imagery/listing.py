"""The entries of folders as people keep them."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

# What macOS, Windows, Linux and network drives leave behind. Some of them hold thumbnails.
_SYSTEM_FOLDERS = {
    "__macosx",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "@eadir",
    "#recycle",
}


def visible_entries(folder: Path) -> list[Path]:
    """In order of name, without hidden files, system folders and links that lead in a circle."""
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".")
        and path.name.lower() not in _SYSTEM_FOLDERS
        and not (path.is_symlink() and _leads_back(path))
    )


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of these lower-case names that is a folder here, in any usual case."""
    spellings = (folder / spelt for name in names for spelt in (name, name.title(), name.upper()))
    return next(filter(Path.is_dir, spellings), None)


def once_each(paths: Iterable[Path]) -> list[Path]:
    """In order of name. A file reached both directly and through a linked folder counts once."""
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[path.parent].append(path)
    direct: dict[Path, Path] = {}
    for folder in sorted(by_folder, key=lambda at: (at.is_symlink(), len(at.parts), at)):
        direct.setdefault(_real(folder), folder)
    return sorted(path for folder in direct.values() for path in by_folder[folder])


def _leads_back(link: Path) -> bool:
    target = _real(link)
    way_here = Path(os.path.normpath(link.absolute())).parents
    return any(_real(folder).is_relative_to(target) for folder in way_here)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises at a link to itself
