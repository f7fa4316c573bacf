"""Are the repeated texts less likely than their controls, to another language model?"""

import sys

import mechinterp as mi


def main(model="demo", **settings):
    run = mi.run(model=model, families=["word_rep", "control_word"], analyses=["likelihood"], **settings)
    print(run.results["likelihood"].to_string())
    print(run.summary["likelihood"]["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
