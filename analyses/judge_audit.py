"""How well does a judge count, and which words does it never hear? Needs Piper and espeak-ng."""

import sys

import mechinterp as mi


def main(judge="facebook/wav2vec2-base-960h", **settings):
    result = mi.audit(judge, **settings)
    print(result.tables["counting"].to_string())
    print(result.summary["vocabulary"]["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
