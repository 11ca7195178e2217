"""Say in a scene's notes what could not be done as intended."""

from typing import Any


def note_fallback(notes: dict[str, Any], reason: str) -> None:
    """Scripts can count `fallbacks`; `warning` is what a command prints."""
    notes["fallbacks"] = [*notes.get("fallbacks", []), reason]
    notes["warning"] = "; ".join(notes["fallbacks"])
