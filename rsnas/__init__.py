"""Find, train and run very small nets that turn imagery into masks and footprints."""

__version__: str


def __getattr__(name: str) -> str:
    """Look the version up on first use: that is slow, and Ctrl-C is not yet quiet at import."""
    if name != "__version__":
        raise AttributeError(f"module 'rsnas' has no attribute '{name}'")
    from importlib.metadata import version

    return version("rsnas")
