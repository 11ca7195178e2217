"""Re-exports of the registry's builders."""

from rsnas.nets.registry import build_for, build_net, check_suits

__all__ = ["build_for", "build_net", "check_suits"]
