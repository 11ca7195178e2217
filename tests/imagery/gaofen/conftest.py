"""Synthetic packages that the Gaofen tests share."""

import shutil

import pytest

from tests.helpers import gaofen_standins as standins


@pytest.fixture(scope="session")
def intact(tmp_path_factory):
    """A small package that no test changes."""
    folder = tmp_path_factory.mktemp("intact") / standins.NAME
    cameras = standins.Cameras.synthetic(384)
    ground = standins.synthetic_imagery(192)
    return standins.imagery_package(folder, cameras, standins.flat(64), ground)


@pytest.fixture
def package(intact, tmp_path):
    """A copy of the intact package that a test may damage."""
    return shutil.copytree(intact, tmp_path / "in" / intact.name)
