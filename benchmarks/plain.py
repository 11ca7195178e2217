"""The rsnas command, with the reference net in place of any net of the fast space."""

from benchmarks.common import plain_net_class
from rsnas.cli.main import main
from rsnas.nets import factory
from rsnas.nets.base import Net


class Plain(plain_net_class(), Net):
    size_multiple = 16


if __name__ == "__main__":
    factory.FastNet = lambda genotype, bands, outputs, make_cell: Plain(bands, outputs)
    main()
