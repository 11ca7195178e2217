import json
import os
import subprocess
import sys
from pathlib import Path

from PIL import Image

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_demo_runs_all_six_commands_and_calls_its_scores_synthetic(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", EXAMPLES / "demo.sh", tmp_path / "a demo", "5s", "15s"],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    records = [json.loads(line) for line in done.stdout.splitlines()]
    assert [record["status"] for record in records] == ["ok"] * 6
    assert records[-1]["objects"]["truth"] > 80
    assert "SYNTHETIC" in done.stderr
    # The town's 192 x 240 m, at the finest pixel size of the search's parent.
    preview = Image.open(tmp_path / "a demo/out/test.preview.png")
    assert preview.size == (round(192 / 0.27), round(240 / 0.27))
