"""Is it the repeated word that hurts, or any short period?"""

import sys

import mechinterp as mi


def main(model="demo", **settings):
    run = mi.run(model=model, sets=["period"], analyses=["behavior"], **settings)
    print(run.results["period"].to_string())
    print(run.summary["period"]["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
