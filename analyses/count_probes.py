"""Can k, or the count so far, be read from the states?"""

import sys

import mechinterp as mi


def main(model="demo", **settings):
    run = mi.run(
        model=model,
        sets=["core", "extension"],
        families=["word_rep", "control_word"],
        analyses=["probe"],
        **settings,
    )
    print(run.results["probe"].to_string())
    print(run.summary["probe"]["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
