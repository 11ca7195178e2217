"""Find, train and run very small nets that turn imagery into masks and footprints."""

from importlib.metadata import version

__version__ = version("rsnas")
