"""Genotypes, and the nets that are built from them."""

import hashlib
import re
from pathlib import Path

import torch

from rsnas.nets.base import count_parameters
from rsnas.nets.cell_nets import FastNet
from rsnas.nets.genotype import Genotype
from rsnas.nets.registry import NAS_HRIS, STARTER, build_net

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "formats.md"


def test_the_documented_genotype_is_the_starter():
    blocks = re.findall(r"```json\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    (text,) = [block for block in blocks if Genotype.FORMAT in block]
    assert Genotype.from_json(text, PAGE) == STARTER.model_copy(update={"origin": ""})


def test_weights_keep_the_names_and_shapes_of_checkpoint_version_1():
    """If this fails, users' checkpoints no longer load: raise the version and migrate them."""
    cells = {
        "normal": ("2 = sep_conv_3x3(0) + dil_conv_3x3(1)", *STARTER.normal[1:]),
        "reduction": ("2 = skip_connect(0)", *STARTER.reduction[1:]),
    }
    weights = FastNet(STARTER.model_copy(update=cells), 3, 2).state_dict()
    layout = [(name, tuple(tensor.shape)) for name, tensor in weights.items()]
    assert hashlib.sha256(str(layout).encode()).hexdigest()[:16] == "4df686b75f5a33ae"


def test_nas_hris_has_the_published_size():
    net = build_net(NAS_HRIS, 3, 2)
    on_edges = sum(count_parameters(cell.operations) for cell in net.cells)
    assert (count_parameters(net), count_parameters(net) - on_edges) == (186_806, 56_102)


def test_drop_path_grows_during_training_and_is_off_in_eval_mode():
    net = build_net(NAS_HRIS, 3, 2)
    image = torch.randn(4, 3, 8, 8)
    net.drop_path = 0.2
    net.set_progress(0)
    assert torch.equal(net(image), net(image))
    net.set_progress(1)
    assert not torch.equal(net(image), net(image))
    assert torch.equal(net.eval()(image), net(image))
