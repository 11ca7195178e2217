"""The base class of all configs, and the function that declares an option."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from rsnas.errors import UsageError


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line.

    Attributes:
        metavar: The placeholder for its value in the help.
        aliases: Other spellings, such as "-o".
        auto: What happens when the option is left out, if its default is None.
    """

    metavar: str | None
    aliases: tuple[str, ...]
    auto: str | None


def option(
    default: Any,
    help: str,
    *,
    metavar: str | None = None,
    aliases: tuple[str, ...] = (),
    auto: str | None = None,
    **limits: Any,
) -> Any:
    """Declare a field of a config.

    Args:
        default: The default value, or `...` if the option is required.
        help: Full sentences that stand alone, for `--help` and the reference pages.
        metavar: See `Flag`.
        aliases: See `Flag`.
        auto: See `Flag`.
        **limits: The allowed range, as pydantic's `ge`, `gt`, `le`, `lt` and `multiple_of`.
    """
    field = Field(default, description=help, **limits)
    field.metadata.append(Flag(metavar, aliases, auto))
    return field


def flag_name(field: str) -> str:
    """Return the flag of a field: `min_area` is `--min-area`, and `for_` is `--for`."""
    return "--" + field.rstrip("_").replace("_", "-")


class Config(BaseModel):
    """An immutable set of options. Each field is named as its flag."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    # The heading in `--help` over the options that a class declares itself.
    HEADING: ClassVar[str] = "Options"

    def given_flags(self, fields: Iterable[str]) -> list[str]:
        """Return the flags of those of `fields` that differ from their defaults."""
        flags = []
        for name in fields:
            value = getattr(self, name)
            if value != type(self).model_fields[name].default:
                flags.append(flag_name(f"no_{name}" if value is False else name))
        return flags

    def refuse(self, fields: Iterable[str], context: str) -> None:
        """Refuse options that would have no effect.

        Args:
            fields: The names of the options that do not apply.
            context: Ends the sentence "--flag does not apply ...", as in "without --labels".

        Raises:
            UsageError: If one of the options was given.
        """
        if flags := self.given_flags(fields):
            raise UsageError(f"{flags[0]} does not apply {context}; drop it")

    def paths(self) -> dict[str, Path]:
        """Return the options that name a file or folder."""
        return {name: value for name, value in self if isinstance(value, Path)}

    def with_absolute_paths(self) -> Self:
        """Return a copy that means the same in a process with another working directory."""
        absolute = {name: path.absolute() for name, path in self.paths().items()}
        return self.model_copy(update=absolute)
