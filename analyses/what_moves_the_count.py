"""Look for what does move the count: whole-state patches, and knocking out the pointing heads."""

import sys

import mechinterp as mi


def main(model="demo", windows=(range(32), range(32, 64)), **settings):
    run = mi.run(model=model, families=["word_rep", "control_word"], analyses=["flatness"], **settings)
    depth = len(run.model.blocks)
    sweep = mi.sweep(run, layers=[depth // 4, depth // 2], windows=windows)
    print(sweep.tables["conditions"].to_string())

    heads = run.results["pointing_heads"]
    chosen = heads.iloc[[0, 1, -1]]  # the two best, and the worst as a control
    knock_outs = {
        f"head {row.layer}.{row.head}": mi.knock_out(row.layer, windows[-1], row.head)
        for row in chosen.itertuples()
    }
    print(mi.intervene(run, knock_outs).tables["conditions"].to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
