"""The JSON that users keep, with its format and version."""

import json
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from rsnas.errors import RsnasError, first_line
from rsnas.files import atomic_file, require_file
from rsnas.limits import MAX_DOCUMENT_BYTES, require_size


class Frozen(BaseModel):
    """An immutable part of a stored document."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Document(Frozen):
    """JSON that users keep. It names its format and version, so that later releases can open it.

    So far each version has only added fields and values, so earlier ones need no migration.
    """

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    def to_json(self) -> str:
        header = {"format": self.FORMAT, "version": self.VERSION}
        return json.dumps(header | self.model_dump(mode="json"), indent=2) + "\n"

    def save(self, path: Path) -> None:
        with atomic_file(path) as draft:
            draft.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Self:
        require_file(path)
        require_size(path, MAX_DOCUMENT_BYTES, f"check that it is an {cls.FORMAT}")
        return cls.from_json(path.read_bytes(), path)

    @classmethod
    def from_json(cls, text: str | bytes, source: Path) -> Self:
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise RsnasError(
                f"{source}: not an {cls.FORMAT} ({first_line(error)}); check the path"
            ) from error
        if not isinstance(fields, dict) or fields.pop("format", None) != cls.FORMAT:
            raise RsnasError(f"{source}: not an {cls.FORMAT}; check the path")
        version = fields.pop("version", None)
        if version not in range(1, cls.VERSION + 1):
            raise RsnasError(
                f"{source}: {cls.FORMAT} version {version}, but this release reads up to "
                f"{cls.VERSION}; upgrade rsnas"
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"])) or "content"
            raise RsnasError(
                f"{source}: bad {cls.FORMAT} ({where}: {fault['msg']}); mend or rebuild it"
            ) from error
