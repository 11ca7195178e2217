import hashlib
import re
from pathlib import Path

from rsnas.nets.cell_nets import FastNet
from rsnas.nets.genotype import Genotype
from rsnas.nets.registry import STARTER

PAGE = Path(__file__).parents[2] / "docs" / "search.md"


def test_the_documented_genotype_is_the_starter():
    text = re.search(r"```json\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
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
