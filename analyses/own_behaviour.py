"""Which heads carry a behaviour of your own? Here: saying "blue" where the text has it, and not "green".

To adapt it, change the score and the two texts, which must have as many tokens as each other.
"""

import sys

import mechinterp as mi


def main(
    model="demo", text="The light was blue before the storm.", donor="The light was green before the storm."
):
    backbone = mi.load(model).reader()
    (take,) = mi.generate(backbone, text, temperature=0, max_frames=200)

    # The behaviour shows at the first frame for which the donor's text predicts something else.
    own, theirs = mi.logits(backbone, [take, mi.Take("donor", donor, take.frames)])
    changed = (own.softmax(1) - theirs.softmax(1)).abs().sum(1).gt(1).nonzero()
    if not len(changed) or len(backbone.prompt(text)) != len(backbone.prompt(donor)):
        sys.exit("The donor's text must have as many tokens, and change what is said.")
    frame = int(changed[0])
    right, wrong = own[frame].argmax(), theirs[frame].argmax()
    measure = mi.Measure(backbone, take, lambda logits: logits[0, right] - logits[0, wrong], frames=[frame])
    print(f"At frame {frame} the right token leads by {measure():.2f}.")
    print("If each block were the last:", *(f"{lead:.2f}" for lead in mi.logit_lens(measure)))

    heads = mi.patch_sweep(measure, donor).set_index(["layer", "head"])[["effect"]]
    heads["estimate"] = mi.patch_sweep(measure, donor, method="attribution").effect.to_numpy()
    heads["direct"] = mi.direct_attribution(measure).dropna().set_index(["layer", "head"]).effect
    print(heads.sort_values("effect").head().round(2).to_string())

    found = mi.smallest_head_set(measure, donor)
    print(
        f"Heads {found.heads} together move it by {found.effect:.2f}, of {found.effect_of_all:.2f} for all."
    )

    # An effect on one forced take is a guess until free generation shows it.
    names = [f"blocks.{layer}.attn.hook_v" for layer in sorted({layer for layer, _ in found.heads})]
    values = mi.activations(backbone, mi.Take("donor", donor, take.frames), names, prompt=True)
    edits = [mi.patch(name, mi.characters(), values[name]) for name in names]
    (edited,) = mi.generate(backbone, text, temperature=0, max_frames=200, edits=edits)
    follows = int(wrong) == edited.frames[frame].ravel()[0]
    print(f"With the donor's values in those blocks, it says the donor's token: {follows}")


if __name__ == "__main__":
    main(*sys.argv[1:])
