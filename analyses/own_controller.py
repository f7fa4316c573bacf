"""A controller of your own: a model may not stop before its heads have reached the last word."""

import sys

import torch

import mechinterp as mi


class NoEarlyStop(mi.Controller):
    def __init__(self, model):
        self.heads, self.stop_ids = mi.following_heads(model), model.stop_ids

    def start(self, text, prompt):
        last_word = len(text) - len(text.split()[-1])
        self.last_tokens = [i for i, (_, end) in enumerate(prompt.text_spans) if end > last_word]
        self.arrived = False

    def attend(self, frame, attention):
        self.arrived |= attention[:, self.last_tokens].sum(1).mean() > 0.3

    def logits(self, logits):
        return logits if self.arrived else logits.index_fill(0, self.stop_ids, -torch.inf)


def main(model="demo", seeds=range(8)):
    model, text = mi.load(model).reader(), "The dog was very big and it ran across the field."
    hasty = mi.Edit(len(model.blocks) - 1, range(4, 8), lambda states, sites: toward_the_stop(model, states))
    for name, controller in (("alone", None), ("controlled", NoEarlyStop(model))):
        takes = mi.generate(model, text, seeds, max_frames=400, edits=[hasty], controller=controller)
        print(f"{name}: the shortest take has {min(len(take.frames) for take in takes)} frames")


def toward_the_stop(model, states):
    """A fault for it to mend."""
    direction = model.head.weight[model.stop_ids[0]]
    return states + 2 * states.norm(dim=1, keepdim=True) * direction / direction.norm()


if __name__ == "__main__":
    main(*sys.argv[1:])
