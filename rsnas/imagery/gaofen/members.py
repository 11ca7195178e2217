"""Recognise the files of a Gaofen package by their names.

Every folder listing imports this module, so it imports nothing that is slow to load.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

# The multispectral camera and the panchromatic one.
Camera = Literal["mss", "pan"]

ARCHIVE_SUFFIXES = (".tar.gz", ".tgz")
TIFF_SUFFIXES = (".tiff", ".tif")
SIDECAR_SUFFIXES = (".xml", ".rpb")

# As in "<package>-MSS1". Later satellites say MUX for MSS, and GF-7 pansharpens its backward pair.
_CAMERA_STEM = re.compile(
    r"(?P<package>.+)-(?:BWD)?(?P<camera>MSS|MUX|PAN)(?P<number>\d?)", re.IGNORECASE
)
# A wide-field package has one multispectral image, whose name has no camera suffix.
_WIDE_FIELD_STEM = re.compile(r"GF1_WFV\d_.*L1A\d+", re.IGNORECASE)
# As in "GF2_PMS1_E116.4_N39.9_20200510_L1A0000000001".
_DELIVERED_NAME = re.compile(r"GF\d[A-Z]?_\w+_[EW][\d.]+_[NS][\d.]+_\d{8}_L1A\d+", re.IGNORECASE)


class MemberName(NamedTuple):
    """What the name of a package's file says: the package, the camera and any number it has."""

    package: str
    camera: Camera
    number: str = ""


@dataclass(frozen=True)
class ImageFiles:
    """The three files of one image, which share a stem. A missing one has its expected name.

    Attributes:
        tiff: The digital numbers.
        rpb: The RPCs.
        xml: The metadata.
    """

    tiff: Path
    rpb: Path
    xml: Path


@dataclass(frozen=True)
class Package:
    """The name of a package, and the files of each of its images.

    GF-1B, C and D may deliver two pairs of cameras, which see adjacent ground. Each pair is then a
    `Package`, and both have the same name.
    """

    name: str
    images: dict[Camera, ImageFiles]

    @property
    def handle(self) -> Path:
        """The sidecar that stands for this package among others in its folder."""
        images = [self.images[camera] for camera in sorted(self.images)]
        return next(file for image in images for file in (image.xml, image.rpb) if file.exists())

    def owns(self, path: Path) -> bool:
        """Return whether a file in the package's folder came with it, as browse images do."""
        return any(path.name.startswith(self.name + separator) for separator in "-_.")


def packages_among(files: Iterable[Path]) -> list[Package]:
    """Return the packages among the files of one folder, whether complete or not."""
    files_by_package: dict[str, dict[MemberName, Path]] = {}
    for file in sorted(files):
        name = member_name(file)
        if name is not None and not file.name.startswith("."):
            files_by_package.setdefault(name.package, {})[name] = file
    packages = [pair for named in files_by_package.values() for pair in _camera_pairs(named)]
    # Finished products often keep a package's names, but not its sidecars.
    return [package for package in packages if _has_sidecar(package)]


def member_name(path: Path) -> MemberName | None:
    """Parse the name of a package's TIFF, RPB or XML file. Return None for any other file."""
    if path.suffix.lower() not in (*TIFF_SUFFIXES, *SIDECAR_SUFFIXES):
        return None
    if match := _CAMERA_STEM.fullmatch(path.stem):
        camera: Camera = "pan" if match["camera"].lower() == "pan" else "mss"
        return MemberName(match["package"], camera, match["number"])
    if _WIDE_FIELD_STEM.fullmatch(path.stem):
        return MemberName(path.stem, "mss")
    return None


def image_files(member: Path) -> ImageFiles:
    """Return the files that share a member's stem."""
    return ImageFiles(
        tiff=_sibling(member, *TIFF_SUFFIXES),
        rpb=_sibling(member, ".rpb"),
        xml=_sibling(member, ".xml"),
    )


def is_archive(path: Path) -> bool:
    """Return whether a file is named as a gzipped tar archive."""
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def is_gaofen_name(name: str) -> bool:
    """Return whether a name starts with that of a Gaofen satellite, such as GF2."""
    return re.match(r"GF\d", name, re.IGNORECASE) is not None


def is_sidecar(path: Path) -> bool:
    """Return whether a file is named as an XML or RPB file of a package."""
    is_of_package = is_gaofen_name(path.name) or member_name(path) is not None
    return is_of_package and path.suffix.lower() in SIDECAR_SUFFIXES


def has_delivered_name(path: Path) -> bool:
    """Return whether a file is named as the ground segment names it, with its place and date."""
    name = member_name(path)
    return name is not None and _DELIVERED_NAME.fullmatch(name.package) is not None


def _camera_pairs(files: dict[MemberName, Path]) -> list[Package]:
    """Group the images of one package by their cameras' number, if it has two of one kind."""
    has_one_pair = len({name.camera for name in files}) == len(files)
    pairs: dict[str, Package] = {}
    for name, file in files.items():
        pair = pairs.setdefault("" if has_one_pair else name.number, Package(name.package, {}))
        pair.images[name.camera] = image_files(file)
    return list(pairs.values())


def _sibling(member: Path, *suffixes: str) -> Path:
    """Return the file with a member's stem and one of `suffixes`, in lower or upper case."""
    if member.suffix.lower() in suffixes:
        return member
    candidates = [
        member.with_suffix(spelling) for suffix in suffixes for spelling in (suffix, suffix.upper())
    ]
    return next(filter(Path.is_file, candidates), candidates[0])


def _has_sidecar(package: Package) -> bool:
    images = package.images.values()
    if any(image.rpb.exists() for image in images):
        return True
    return is_gaofen_name(package.name) and any(image.xml.exists() for image in images)
