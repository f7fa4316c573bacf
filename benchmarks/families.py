"""Each family's synthesis of mixed lengths, against its own upstream loop, on small random checkpoints.

Upstream runs in the Python that can import it: XTTS in .venv-extras, and the others in those that
QWEN_PYTHON, COSYVOICE_PYTHON and F5_PYTHON name. A family without one is skipped.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import at_least, say

_EXTRAS = ".venv-extras/bin/python"
UPSTREAM_PYTHON = {
    "llasa": sys.executable,
    "csm": sys.executable,
    "xtts": os.environ.get("XTTS_PYTHON", _EXTRAS if Path(_EXTRAS).exists() else None),
    "qwen3-tts": os.environ.get("QWEN_PYTHON"),
    "cosyvoice2": os.environ.get("COSYVOICE_PYTHON"),
    "f5": os.environ.get("F5_PYTHON"),
}


def _side(python, side, family, folder):
    command = [python, "-m", "benchmarks.family_loops", side, family, folder]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise SystemExit(finished.stderr[-2000:])
    return json.loads(finished.stdout.splitlines()[-1])


def main():
    for family, python in UPSTREAM_PYTHON.items():
        if python is None:
            say(f"{family}: skipped, since no Python here has its upstream")
            continue
        with tempfile.TemporaryDirectory() as folder:
            theirs = _side(python, "upstream", family, folder)
            ours = _side(python if family == "xtts" else sys.executable, "ours", family, folder)
        agree = all(abs(a - b) < 1e-2 for a, b in zip(ours.pop("check"), theirs.pop("check"), strict=True))
        say(f"{family}: ours {ours['seconds']:.1f} s; outputs agree: {agree}")
        for loop, seconds in theirs.items():
            at_least(
                f"against upstream, {loop} ({seconds:.1f} s)",
                seconds / ours["seconds"],
                1 if family == "f5" else 3,
            )
