"""An archive is unpacked safely, or refused in one line, and leaves nothing behind."""

import errno
import gzip
import io
import os
import pickle
import shutil
import tarfile
from collections import namedtuple

import numpy as np
import pytest

from rsnas.errors import RsnasError, UnpackError, WriteError
from rsnas.imagery.gaofen import archive as unpacking
from rsnas.imagery.open import open_scene
from tests.helpers.gaofen_standins import NAME, pack


@pytest.fixture
def archive(package):
    return package.with_name(f"{NAME}.tar.gz")


@pytest.fixture
def refusal(archive, tmp_path):
    """A function that opens the archive, checks that nothing is left, and returns the error."""

    def attempt():
        before = set(tmp_path.rglob("*"))
        with pytest.raises(RsnasError) as caught:
            open_scene(archive, scratch=tmp_path / "out" / "deep")
        assert set(tmp_path.rglob("*")) == before
        message = str(caught.value)
        assert message.startswith(str(archive))
        assert "\n" not in message
        return message

    return attempt


def pack_with(package, archive, name, **fields):
    """Pack a package with one extra member, whose header has `fields`."""
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        extra = tarfile.TarInfo(name)
        for field, value in fields.items():
            setattr(extra, field, value)
        tar.addfile(extra, io.BytesIO(bytes(extra.size)))
        for file in sorted(package.iterdir()):
            if file.name != name:
                tar.add(file, file.name)


@pytest.mark.parametrize("prefix", ["", "./", "GF2PMS1/"])
def test_an_archive_reads_as_its_folder_does(package, archive, tmp_path, prefix):
    pack(package, archive, prefix)
    before = set(tmp_path.rglob("*"))
    with (
        open_scene(archive, scratch=tmp_path) as packed,
        open_scene(package) as plain,
    ):
        assert (packed.path, packed.grid) == (archive, plain.grid)
        window = plain.grid.window
        assert np.array_equal(packed.read(window).pixels, plain.read(window).pixels)
    assert set(tmp_path.rglob("*")) == before


def test_a_cut_off_archive_names_the_member(package, archive, refusal):
    archive.write_bytes(pack(package, archive).read_bytes()[:-20_000])
    assert f"cut off or damaged in '{NAME}-PAN1.tiff'" in refusal()


def test_an_archive_with_a_wrong_checksum_is_refused(package, archive, refusal):
    content = bytearray(pack(package, archive).read_bytes())
    content[-6] ^= 1
    archive.write_bytes(content)
    assert "CRC" in refusal()


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>Not found</html>", gzip.compress(b"text" * 999)],
    ids=["empty", "a page", "no tar"],  # gzip stamps the time, and workers must agree on names
)
def test_a_file_that_is_not_an_archive_is_refused(archive, refusal, content):
    archive.write_bytes(content)
    assert "damaged at its start" in refusal()


def test_a_missing_member_is_named_within_the_archive(package, archive, refusal):
    (package / f"{NAME}-PAN1.rpb").unlink()
    pack(package, archive)
    assert refusal().startswith(f"{archive / NAME}-PAN1.rpb: is missing")


def test_an_archive_without_a_gaofen_image_is_refused(archive, refusal, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "readme.txt").write_text("hello")
    pack(tmp_path / "notes", archive)
    assert "holds no Gaofen image" in refusal()


@pytest.mark.parametrize("folder", ["..", "a/../..", "..\\", "{tmp}"])
def test_a_member_path_outside_the_archive_is_refused(package, archive, refusal, tmp_path, folder):
    pack_with(package, archive, f"{folder.format(tmp=tmp_path)}/escaped-MSS1.xml", size=3)
    assert "escaped-MSS1.xml' points outside" in refusal()


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_a_member_that_is_a_link_or_device_is_refused(package, archive, refusal, kind):
    name = f"{NAME}-MSS1.rpb"
    pack_with(package, archive, name, type=kind, linkname=str(package / name))
    assert f"'{name}' is a link" in refusal()


def test_a_linked_folder_is_not_written_through(package, archive, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    with tarfile.open(archive, "w:gz") as tar:
        link = tarfile.TarInfo("inner")
        link.type = tarfile.SYMTYPE
        link.linkname = str(tmp_path / "elsewhere")
        tar.addfile(link)
        for file in package.iterdir():
            tar.add(file, f"inner/{file.name}")
    with open_scene(archive):
        assert not any((tmp_path / "elsewhere").iterdir())


def test_an_archive_with_a_duplicate_member_is_refused(package, archive, refusal):
    pack_with(package, archive, f"copy/{NAME}-MSS1.rpb", size=3)
    assert "twice" in refusal()


def test_a_vrt_named_as_a_tiff_is_not_opened(package, archive, refusal):
    (package / f"{NAME}-MSS1.tiff").write_text('<VRTDataset rasterXSize="9" rasterYSize="9"/>')
    pack(package, archive)
    assert "MSS1.tiff: is not a TIFF" in refusal()


def test_the_size_limit_applies_before_unpacking(archive, refusal):
    huge = tarfile.TarInfo(f"{NAME}-PAN1.tiff")
    huge.size = 17 * 10**9
    archive.write_bytes(gzip.compress(huge.tobuf(tarfile.GNU_FORMAT)))
    assert f"at '{huge.name}' it passes the limit of 16 GB" in refusal()


def test_an_archive_with_too_many_members_is_refused(archive, refusal):
    archive.write_bytes(gzip.compress(tarfile.TarInfo("empty").tobuf() * 1001))
    assert "1000 members" in refusal()


def test_a_huge_tar_header_is_not_read(archive, refusal):
    header = tarfile.TarInfo("name")
    header.type = tarfile.GNUTYPE_LONGNAME
    header.size = 2**32
    archive.write_bytes(gzip.compress(header.tobuf(tarfile.GNU_FORMAT)))
    assert "header is too large" in refusal()


def test_a_chain_of_small_tar_headers_is_not_read(archive, refusal):
    header = tarfile.TarInfo("name")
    header.type = tarfile.GNUTYPE_LONGNAME
    header.size = 512
    link = header.tobuf(tarfile.GNU_FORMAT) + bytes(header.size)
    archive.write_bytes(gzip.compress(tarfile.TarInfo("empty").tobuf() + link * 5000))
    assert "header is too large" in refusal()


def test_free_space_is_checked_first(package, archive, refusal, monkeypatch):
    pack(package, archive)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    monkeypatch.setattr(unpacking.tarfile, "open", None)
    assert "0 MB free" in refusal()


def test_a_disk_that_fills_while_unpacking_is_reported(package, archive, refusal, monkeypatch):
    def fill_disk(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    pack(package, archive)
    monkeypatch.setattr(shutil, "copyfileobj", fill_disk)
    assert f"({os.strerror(errno.ENOSPC)}); free some space" in refusal()


def test_an_unpack_error_is_a_write_error_that_survives_pickling(tmp_path):
    error = UnpackError(tmp_path / "a.tar.gz", tmp_path, "no room")
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, WriteError)
    assert (type(copy), str(copy), vars(copy)) == (UnpackError, str(error), vars(error))
    assert "a.tar.gz" in copy.cause
