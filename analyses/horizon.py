"""How far does the model count? k*, horizon fits, and the extension to k = 128."""

import sys

import mechinterp as mi


def main(model="demo", **settings):
    run = mi.run(model=model, sets=["core", "extension"], analyses=["behavior"], **settings)
    print(run.results["k_star"].to_string())
    print(run.results["horizon"].to_string())
    print(run.summary["extension"]["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
