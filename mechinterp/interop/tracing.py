"""A user's nnsight intervention as an edit, so that it runs inside our decode loop."""

import copy
from collections.abc import Callable
from typing import Any

import nnsight
from torch import Tensor

from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.hooks import Detour
from mechinterp.engine.sites import Sites


def nnsight_edit(model: Backbone, frames: range, intervention: Callable[[Any, Sites], None]) -> Detour:
    """Call `intervention(stack, sites)` inside an nnsight trace of each pass that predicts `frames`.

    `stack` is the traced model. While generating, its states are [item, 1, width]. In a
    teacher-forced pass they cover the whole sequence, and `sites.frames` is -1 in the prompt.
    """
    # nnsight rewires the modules that it wraps for good, so it gets its own, sharing the weights.
    tensors = (*model.stack.parameters(), *model.stack.buffers())
    traced = nnsight.NNsight(copy.deepcopy(model.stack, {id(tensor): tensor for tensor in tensors}))

    def forward(inputs: dict[str, Any], sites: Sites) -> Tensor:
        with traced.trace(**inputs):
            intervention(traced, sites)
            output = nnsight.save(traced.output)
        return output[0]

    return Detour(frames, forward)
