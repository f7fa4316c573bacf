"""python -m benchmarks [NAME ...]: print each figure beside its peers and its target."""

import os
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version

from benchmarks import harness

NAMES = """
    study generate families capture judge analyses singular_values streaming patching sweeps flow
    commands report workers fast_paths repair_speed
""".split()  # noqa: SIM905
ON_REQUEST = ["gpu", "faults", "judge_accuracy", "judge_levels", "demo_accuracy", "explain"]
ON_REQUEST += ["demo_letters", "repair", "repair_rivals", "repair_seams"]

if __name__ == "__main__":
    names = sys.argv[1:] or NAMES
    if unknown := set(names) - {*NAMES, *ON_REQUEST}:
        sys.exit(f"Unknown benchmark {min(unknown)!r}. Choose from: {', '.join(NAMES + ON_REQUEST)}")
    if len(names) > 1:  # each in a process of its own, so that one's memory does not count in the next
        failed = [
            name for name in names if subprocess.run([sys.executable, "-m", "benchmarks", name]).returncode
        ]
        sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
    libraries = ", ".join(
        f"{x} {version(x)}" for x in ("torch", "transformers", "transformer-lens", "nnsight")
    )
    harness.say(f"\n## {names[0]} ({os.cpu_count()} cores; {libraries})")
    import_module(f"benchmarks.{names[0]}").main()
    sys.exit(f"The answers disagree: {'; '.join(harness.disagreements)}" if harness.disagreements else 0)
