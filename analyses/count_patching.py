"""Does writing the count coordinate move the count? The same as `mechinterp patch`."""

import sys

import mechinterp as mi


def main(model="demo", **settings):
    run = mi.prepare(model=model, **settings)
    result = mi.patch_counts(run)
    print(result.tables["patching_doses"].to_string())
    print(result.tables["patching"].to_string())
    print(result.summary["verdict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
