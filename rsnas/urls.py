"""Inputs named by http(s) URL. They pass wherever a path does, and never show their secrets."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

# Path itself can be subclassed only from Python 3.12.
if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())

_URL = re.compile(
    r"(?P<scheme>https?)://(?:[^/?#]*@)?(?P<host>[^/?#]+)(?P<path>[^?#]*)", re.IGNORECASE
)


class Url(_Path):
    """Made by `as_input`. It prints without its query and password, which only `address` has."""

    address = ""  # empty in a path that is derived from a URL, such as its parent

    def __str__(self) -> str:
        match = _URL.match(self.address)
        return match.expand(r"\g<scheme>://\g<host>\g<path>") if match else super().__str__()

    def __reduce__(self) -> tuple[Any, ...]:
        return as_input, (self.address or str(self),)


def as_input(text: str) -> Path:
    """A URL or else a local path, even one with a drive letter."""
    match = _URL.match(text)
    if not match:
        return Path(text)
    url = Url(f"{match['scheme']}:", match["host"], *unquote(match["path"]).split("/"))
    url.address = text
    return url


def address_of(path: Path) -> str:
    """The whole URL, to fetch and never to show; empty for a local path."""
    return path.address if isinstance(path, Url) else ""
