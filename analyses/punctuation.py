"""Do commas, full stops or 'and' between the copies restore the count?"""

import sys

import mechinterp as mi


def main(model="demo", **settings):
    run = mi.run(model=model, sets=["period", "punctuation"], analyses=["behavior"], **settings)
    print(run.results["punctuation"].to_string())
    print(run.summary["punctuation"]["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
