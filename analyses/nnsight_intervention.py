"""Your own nnsight intervention during synthesis, with the study's judge and statistics."""

import sys

import mechinterp as mi


def halve_the_last_attention(stack, sites):
    stack.layers[-1].self_attn.o_proj.output[:] *= 0.5


def main(model="demo", **settings):
    run = mi.prepare(model=model, **settings)
    edit = mi.nnsight_edit(run.model, range(32, 96), halve_the_last_attention)
    print(mi.intervene(run, {"half attention": edit}).tables["conditions"].to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
