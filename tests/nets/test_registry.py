"""The registry of net families."""

import subprocess
import sys

import pytest
from pydantic import ValidationError

from rsnas.nets.registry import FAMILIES, NAMED, family_of
from rsnas.nets.spec import ArchSpec


def test_each_named_architecture_belongs_to_the_family_that_lists_it():
    for family in FAMILIES.values():
        for name in family.named:
            assert NAMED[name].origin == name
            assert family_of(NAMED[name]) is family


@pytest.mark.parametrize("family", ["no-such-family", "fast"])
def test_an_arch_spec_refuses_a_family_that_is_unknown_or_needs_a_genotype(family):
    with pytest.raises(ValidationError, match="the family is one of denseaspp"):
        ArchSpec(family=family, origin="net")


def test_architectures_are_looked_up_without_importing_torch():
    script = (
        "import sys\n"
        "from rsnas.nets.registry import family_of, find_architecture\n"
        "family_of(find_architecture('timm:resnet18'))\n"
        "assert 'torch' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
