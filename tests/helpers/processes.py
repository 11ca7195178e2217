"""Run rsnas in a subprocess, and read back the files that it leaves."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import geopandas

# The timeout in seconds, for a process that hangs. No test depends on how long one takes.
TIMEOUT_SECONDS = 600
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
}


def start(*arguments, prelude="", **keywords):
    """Start an rsnas command. `prelude` is Python code that runs in its process first."""
    command = [sys.executable, "-c", f"{prelude}\nfrom rsnas.cli.main import main\nmain()"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *map(str, arguments)], **streams | keywords)


def finish(process):
    """Wait for a process, and return its exit code, its records and its stderr."""
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    return process.returncode, records_in(stdout or ""), stderr


def bash(*arguments, **variables):
    """Run bash with `rsnas` on its PATH, and with further environment variables."""
    command = ["bash", "-o", "pipefail", *map(str, arguments)]
    environment = ENVIRONMENT | variables
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


def records_in(text):
    """Parse JSON Lines."""
    return [json.loads(line) for line in text.splitlines()]


def contents(folder):
    """Return the bytes of every visible file below a folder, by relative name.

    A GeoPackage holds a timestamp, so it is given as the GeoJSON of its features instead.
    """
    found = {}
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        name = path.relative_to(folder)
        if any(part.startswith(".") for part in name.parts):
            continue
        if path.suffix == ".gpkg":
            found[str(name)] = geopandas.read_file(path).to_json()
        else:
            found[str(name)] = path.read_bytes()
    return found


def staging_paths_in(folder):
    """Return the staging files and folders that are left below a folder."""
    return [*Path(folder).rglob(".rsnas-*"), *Path(folder).rglob(".rsnas.swap-*")]


def free_port():
    """Return a loopback port that is not in use."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
