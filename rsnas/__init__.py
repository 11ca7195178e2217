"""Search for, train and run very small nets that turn imagery into masks and footprints.

The Python interface is `rsnas.api`, which has one function for each command.
"""

__version__: str


def __getattr__(name: str) -> str:
    """Look `__version__` up on first use.

    The lookup is slow, and a Ctrl-C during import would print a traceback, because the command
    line has not yet installed its signal handlers.
    """
    if name != "__version__":
        raise AttributeError(f"module 'rsnas' has no attribute '{name}'")
    from importlib.metadata import version

    return version("rsnas")
