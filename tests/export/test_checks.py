"""The measurements of an exported model."""

import numpy as np
import torch
from torch.nn import functional as F

from rsnas.export.checks import measure_halo


def test_the_halo_covers_the_receptive_field_and_is_none_for_a_global_one():
    tiles = list(np.random.default_rng(0).random((2, 1, 256, 256), np.float32))

    def shift_by_40(images):
        return F.pad(torch.from_numpy(images), (40, 0))[..., :-40].numpy()

    def depend_on_the_width(images):
        return np.full_like(images, images.shape[3] / 1000)

    assert measure_halo(shift_by_40, tiles, 16) == 48
    assert measure_halo(depend_on_the_width, tiles, 16) is None
