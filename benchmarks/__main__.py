"""python -m benchmarks [NAME ...]: print each figure beside its peers and its target."""

import os
import sys
from importlib import import_module
from importlib.metadata import version

NAMES = """
    generate families capture judge analyses singular_values streaming commands patching study workers
""".split()  # noqa: SIM905
ON_REQUEST = ["gpu", "faults", "judge_accuracy", "demo_accuracy"]

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {*NAMES, *ON_REQUEST}:
        sys.exit(f"Unknown benchmark {min(unknown)!r}. Choose from: {', '.join(NAMES + ON_REQUEST)}")
    libraries = ", ".join(
        f"{x} {version(x)}" for x in ("torch", "transformers", "transformer-lens", "nnsight")
    )
    print(f"{os.cpu_count()} cores; {libraries}")
    for name in sys.argv[1:] or NAMES:
        print(f"\n## {name}", flush=True)
        import_module(f"benchmarks.{name}").main()
