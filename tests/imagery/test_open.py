"""Listing the scenes in folders, and logging how one was opened."""

import logging
import sys

import numpy as np
import pytest

from rsnas.config.groups import OrthoOptions
from rsnas.imagery.open import iter_scenes, open_scene
from tests.helpers.builders import write_raster


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def relative_names(scenes, folder):
    return [scene.relative_to(folder).as_posix() for scene in scenes]


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
@pytest.mark.parametrize("has_output", [False, True])
def test_a_linked_folder_is_listed_once_and_under_its_own_name(tmp_path, has_output):
    touch(tmp_path, "in/a/1.tif", "in/b/2.tif", "in/.store/3.tif", "drive/sub/4.tif")
    links = {"a/b": "../b", "c": ".store", "d": "../drive", "e": "../drive/sub"}
    for name, target in links.items():
        (tmp_path / "in" / name).symlink_to(target)
    scenes = iter_scenes([tmp_path / "in"], tmp_path / "out" if has_output else None)
    expected = ["a/1.tif", "b/2.tif", "c/3.tif", "d/sub/4.tif"]
    assert relative_names(scenes, tmp_path / "in") == expected


def test_a_subfolder_is_listed_only_when_its_turn_comes(tmp_path):
    touch(tmp_path, "1.tif", "a/2.tif")
    scenes = iter_scenes([tmp_path], tmp_path / "out")
    assert next(scenes).name == "1.tif"
    touch(tmp_path, "a/3.tif")
    assert relative_names(scenes, tmp_path) == ["a/2.tif", "a/3.tif"]


def test_earlier_outputs_and_a_nested_output_folder_are_not_scenes(tmp_path):
    touch(tmp_path, "a.tif", "a.mask.tif", "out/b.tif", "results/a.preview.png")
    assert relative_names(iter_scenes([tmp_path], tmp_path / "out"), tmp_path) == ["a.tif"]
    assert list(iter_scenes([tmp_path / "results"])) == [tmp_path / "results"]


def test_a_command_s_scene_is_logged_at_info_and_a_dataset_s_tile_is_not(tmp_path, caplog):
    path = write_raster(tmp_path / "a.tif", np.ones((3, 8, 9), np.uint8))
    logger = logging.getLogger("rsnas.imagery.open")
    logger.addHandler(caplog.handler)  # the command line stops its records from propagating
    try:
        with caplog.at_level(logging.INFO, logger.name):
            open_scene(path).close()
            assert not caplog.messages
            open_scene(path, OrthoOptions()).close()
    finally:
        logger.removeHandler(caplog.handler)
    assert "opened as 9 x 8 pixels of uint8 (red, green, blue), GSD 0.5 m" in caplog.text
