"""Pairing images that are named by URL with their labels. Nothing is fetched."""

from pathlib import Path

from rsnas.datasets.pairing import LabelFolder, exclude_label_images
from rsnas.utils.paths import Url


def test_a_url_pairs_with_the_label_in_the_folder_of_the_same_name():
    labels = [Path("labels/new town/a.tif"), Path("labels/old town/a.tif")]
    image = Url("https://example.invalid/old%20town/a.tif?signature=x/y")
    assert LabelFolder(Path("labels"), labels).require(image) == labels[1]


def test_a_label_url_is_excluded_only_if_it_is_beside_its_image():
    image = Url("https://example.invalid/one/a.tif?signature=1")
    label = Url("https://example.invalid/one/a_label.tif?signature=2")
    elsewhere = Url("https://example.invalid/two/a_label.tif")
    assert exclude_label_images([image, label, elsewhere]) == [image, elsewhere]
