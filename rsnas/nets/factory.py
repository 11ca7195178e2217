"""Re-exports of the registry's builders."""

from rsnas.nets.cell_nets import build_cell_net
from rsnas.nets.registry import build_for, build_net, check_suits

__all__ = ["build_cell_net", "build_for", "build_net", "check_suits"]
