"""Fail if the `--json` report has lost anything that 0.1.0 said about the machines in a folder."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(CHECKOUT / "tests"))
from support.released import lost  # noqa: E402

RELEASE = "9454432"


def report(code, snapshot):
    command = [sys.executable, "-S", "-m", "lazyaccel", "--json", "--from", "-"]
    done = subprocess.run(
        command, cwd=code, env={"PATH": os.defpath}, input=snapshot, capture_output=True, check=True
    )
    return json.loads(done.stdout)


with tempfile.TemporaryDirectory() as release:
    archive = subprocess.check_output(["git", "archive", RELEASE, "lazyaccel"], cwd=CHECKOUT)
    subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
    paths, losses = sorted(Path(sys.argv[1]).glob("*.json")), []
    for path in paths:
        reports = (report(code, path.read_bytes()) for code in (release, CHECKOUT))
        losses += lost(*reports, path.stem)
if losses or not paths:
    sys.exit("\n".join(["Lost since the release:", *losses]))
print(f"{len(paths)} machines are reported as by the release")
