"""Recognise the files of a package by their names. Light enough to import for any listing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

Camera = Literal["mss", "pan"]

ARCHIVE_SUFFIXES = (".tar.gz", ".tgz")
TIFF_SUFFIXES = (".tiff", ".tif")
SIDECAR_SUFFIXES = (".xml", ".rpb")

# Later satellites say MUX for MSS, and GF-7 fuses its backward pair.
_PAIRED = re.compile(r"(?P<stem>.+)-(?:BWD)?(?P<camera>MSS|MUX|PAN)\d?", re.IGNORECASE)
_WIDE_FIELD = re.compile(r"GF1_WFV\d_.*L1A\d+", re.IGNORECASE)
_DELIVERED = re.compile(r"GF\d[A-Z]?_\w+_[EW][\d.]+_[NS][\d.]+_\d{8}_L1A\d+", re.IGNORECASE)


class MemberName(NamedTuple):
    package: str
    camera: Camera


@dataclass(frozen=True)
class ImageFiles:
    """An image's three files, paired by exact stem. A missing one has the name it should have."""

    tiff: Path
    rpb: Path
    xml: Path


@dataclass(frozen=True)
class Package:
    name: str
    images: dict[Camera, ImageFiles]

    @property
    def handle(self) -> Path:
        """A file that names this package among others in its folder."""
        ordered = [self.images[camera] for camera in sorted(self.images)]
        return next(file for image in ordered for file in (image.xml, image.rpb) if file.exists())

    def owns(self, path: Path) -> bool:
        """Whether a file in the package's folder came with it, as browse images do."""
        return any(path.name.startswith(self.name + mark) for mark in "-_.")


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def is_gaofen_name(name: str) -> bool:
    return re.match(r"GF\d", name, re.IGNORECASE) is not None


def is_sidecar(path: Path) -> bool:
    is_named_so = is_gaofen_name(path.name) or member_name(path) is not None
    return is_named_so and path.suffix.lower() in SIDECAR_SUFFIXES


def has_delivered_name(path: Path) -> bool:
    """Whether a file is named as the ground segment names it, with its place and date."""
    name = member_name(path)
    return name is not None and _DELIVERED.fullmatch(name.package) is not None


def member_name(path: Path) -> MemberName | None:
    """The package and camera of a TIFF, RPB or XML file; None for any other file."""
    if path.suffix.lower() not in (*TIFF_SUFFIXES, *SIDECAR_SUFFIXES):
        return None
    if match := _PAIRED.fullmatch(path.stem):
        return MemberName(match["stem"], "pan" if match["camera"].lower() == "pan" else "mss")
    return MemberName(path.stem, "mss") if _WIDE_FIELD.fullmatch(path.stem) else None


def image_files(member: Path) -> ImageFiles:
    """The files that share a member's stem."""

    def sibling(*suffixes: str) -> Path:
        if member.suffix.lower() in suffixes:
            return member
        spellings = [member.with_suffix(s) for suffix in suffixes for s in (suffix, suffix.upper())]
        return next(filter(Path.is_file, spellings), spellings[0])

    return ImageFiles(sibling(*TIFF_SUFFIXES), sibling(".rpb"), sibling(".xml"))


def packages_among(files: Iterable[Path]) -> list[Package]:
    """The packages among the files of one folder, whether complete or not."""
    found: dict[str, dict[Camera, ImageFiles]] = {}
    for file in sorted(files):
        if (name := member_name(file)) and not file.name.startswith("."):
            found.setdefault(name.package, {})[name.camera] = image_files(file)
    # Finished products often keep a package's names, but not its sidecars.
    return [
        Package(name, images)
        for name, images in found.items()
        if any(
            image.rpb.exists() or (is_gaofen_name(name) and image.xml.exists())
            for image in images.values()
        )
    ]
