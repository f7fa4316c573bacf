"""The gap against cycled and never-cycled controls, under each rule and exclusion."""

import sys

import mechinterp as mi


def main(model="demo", **settings):
    run = mi.run(model=model, sets=["core", "never-cycled"], analyses=["behavior"], **settings)
    print(run.results["gaps"].to_string())
    print(run.results["rules"].to_string())
    print(run.results["exclusions"].to_string())
    print(run.summary["behavior"]["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
