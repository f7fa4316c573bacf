"""Does one repetition contract onto the next? q, with windows on the words heard."""

import sys

import mechinterp as mi


def main(model="demo", **settings):
    run = mi.run(
        model=model,
        families=["word_rep", "control_word"],
        analyses=["jacobian"],
        q_windows="words",
        **settings,
    )
    print(run.results["jacobian"].to_string())
    print(run.summary["jacobian"]["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
