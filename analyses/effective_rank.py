"""Does effective rank grow with k as fast on repeated text as on controls?"""

import sys

import mechinterp as mi


def main(model="demo", **settings):
    run = mi.run(model=model, families=["word_rep", "control_word"], analyses=["rank"], **settings)
    print(run.results["rank_gain"].to_string())
    print(run.summary["rank"]["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
