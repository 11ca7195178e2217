import json
from dataclasses import dataclass

import pytest
from typer.testing import CliRunner

from rsnas.cli.main import app


@dataclass
class Outcome:
    code: int
    records: list
    stderr: str

    @property
    def record(self):
        """The only record of a command that succeeded."""
        assert self.code == 0, self.stderr
        (record,) = self.records
        return record

    @property
    def error(self):
        """The one line of a command that failed."""
        assert self.code == 1, self.records
        (message,) = [record["error"] for record in self.records if record["status"] == "failed"]
        assert "\n" not in message
        assert message in self.stderr
        return message


@pytest.fixture(scope="session")
def rsnas():
    """Run a command line in this process. Every line of stdout must be JSON."""

    def run(*arguments, stdin=None):
        result = CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)
        records = [json.loads(line) for line in result.stdout.splitlines()]
        return Outcome(result.exit_code, records, result.stderr)

    return run
