"""Statistics across checkpoints, and whether the second counts worse than the first."""

import sys

import mechinterp as mi


def main(*models, **settings):
    runs = [
        mi.run(model=model, analyses=["behavior"], **settings) for model in models or ("demo", "demo-twin")
    ]
    result = mi.panel(runs)
    print(result.tables["checkpoints"].to_string())
    print(result.tables["intervals"].to_string())
    print(mi.gate(runs[0], runs[1]).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
