"""The same words in an order with no period: how much of the deficit goes?"""

import sys

import mechinterp as mi


def main(model="demo", **settings):
    run = mi.run(model=model, sets=["shuffled"], analyses=["behavior"], **settings)
    print(run.results["shuffled"].to_string())
    print(run.summary["shuffled"]["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
