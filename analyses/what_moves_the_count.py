"""Where is the count carried? Give a receiver a donor's whole state, at each block and several places."""

import sys

import mechinterp as mi

TEXT_SITES = ("attn.hook_k@text", "attn.hook_v@text")


def main(model="demo", layers=None, windows=(range(32),), sites=TEXT_SITES, **settings):
    run = mi.prepare(model=model, **settings)
    layers = layers or range(len(run.model.blocks))
    sweeps = {"block outputs": mi.sweep(run, layers, windows)}
    sweeps |= {site: mi.sweep(run, layers, site=site) for site in sites}
    for name, sweep in sweeps.items():
        print(f"{name}\n{sweep.tables['conditions'].to_string()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
