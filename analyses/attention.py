"""Does flat attention go with miscounting, and which heads point at the word being spoken?"""

import sys

import mechinterp as mi


def main(model="demo", **settings):
    run = mi.run(model=model, families=["word_rep", "control_word"], analyses=["flatness"], **settings)
    print(run.results["flatness"].to_string())
    print(run.summary["flatness"]["verdict"])
    print(run.summary["pointing"]["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
