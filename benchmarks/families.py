"""Each family's synthesis of mixed lengths, against its own upstream loop, on small random checkpoints.

Upstream runs in the Python that can import it: XTTS in .venv-extras, and the others in those that
QWEN_PYTHON and COSYVOICE_PYTHON name. A family without one is skipped.
"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Measure, against, agree, in_python, say

_EXTRAS = ".venv-extras/bin/python"
UPSTREAM_PYTHON = {
    "llasa": sys.executable,
    "csm": sys.executable,
    "xtts": os.environ.get("XTTS_PYTHON", _EXTRAS if Path(_EXTRAS).exists() else None),
    "qwen3-tts": os.environ.get("QWEN_PYTHON"),
    "cosyvoice2": os.environ.get("COSYVOICE_PYTHON"),
}


def compare(family, python, items):
    with tempfile.TemporaryDirectory() as folder:
        job = family, folder, items
        expected, theirs = in_python([python], "benchmarks.family_loops", "upstream", *job)
        codes, ours = in_python(
            [python if family == "xtts" else sys.executable], "benchmarks.family_loops", "ours", *job
        )
    say(f"{family}, {items} items: {Measure(*ours)}")
    agree("greedy codes", codes == expected)
    for loop, measure in theirs.items():
        against(f"upstream, {loop}", Measure(*measure), Measure(*ours), 3)


def main():
    for family, python in UPSTREAM_PYTHON.items():
        if python is None:
            say(f"{family}: skipped, since no Python here has its upstream")
            continue
        for items in (12, 120):
            compare(family, python, items)
