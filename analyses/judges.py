"""The same audio under a second judge."""

import sys

import mechinterp as mi


def main(model="demo", **settings):
    run = mi.run(
        model=model,
        families=["word_rep", "control_word"],
        other_judges=["openai/whisper-tiny"],
        analyses=["behavior"],
        **settings,
    )
    print(run.results["judges"].to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
