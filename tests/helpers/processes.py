"""Run rsnas as a user does, and compare what it leaves."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import geopandas

# For a process that hangs. No test depends on how long one takes.
PATIENCE = 600
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
}


def start(*arguments, prelude="", **keywords):
    """`prelude` is Python that runs in the process first."""
    command = [sys.executable, "-c", f"{prelude}\nfrom rsnas.cli.main import main\nmain()"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *map(str, arguments)], **streams | keywords)


def finish(process):
    """Its exit code, records and messages."""
    stdout, stderr = process.communicate(timeout=PATIENCE)
    return process.returncode, records_in(stdout or ""), stderr


def bash(*arguments, **variables):
    command, environment = ["bash", "-o", "pipefail", *map(str, arguments)], ENVIRONMENT | variables
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )


def records_in(text):
    return [json.loads(line) for line in text.splitlines()]


def contents(folder):
    """Every visible file by its name. A GeoPackage holds the time, so it counts by its features."""
    found = {}
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        name = path.relative_to(folder)
        if not any(part.startswith(".") for part in name.parts):
            is_layer = path.suffix == ".gpkg"
            found[str(name)] = (
                geopandas.read_file(path).to_json() if is_layer else path.read_bytes()
            )
    return found


def drafts_in(folder):
    return [*Path(folder).rglob(".rsnas-*"), *Path(folder).rglob(".rsnas.swap-*")]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
