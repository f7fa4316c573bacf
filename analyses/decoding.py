"""Greedy decoding, a penalty sweep and repetition-aware sampling."""

import sys

import mechinterp as mi


def main(model="demo", **settings):
    run = mi.run(
        model=model,
        families=["word_rep", "control_word"],
        conditions=["greedy", "penalty=1.1", "penalty=1.3", "penalty=2", "repetition-aware"],
        analyses=["behavior"],
        **settings,
    )
    print(run.results["decoding"].to_string())
    print(run.summary["decoding"]["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
