"""Passes laid out as transformers lays them out, which is what a user's own hook expects.

Each take has a row, padded on the left. A language model is called whole, on token ids, so that its
embeddings, its head and the model itself see the same too. `stock` chooses that over embeddings.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mechinterp.backbones.causal_lm import CausalLmBackbone
from mechinterp.backbones.protocol import Backbone, Prompt
from mechinterp.engine.hooks import StopPassError

Tokens = Shaped[Tensor, "position *width"]  # ids, or embeddings
Inputs = Shaped[Tensor, "item position *width"]


def reads_ids(model: Backbone, stock: bool) -> bool:
    return stock and isinstance(model, CausalLmBackbone)


def prompt_inputs(model: Backbone, text: str, stock: bool) -> tuple[Prompt, Tokens]:
    if not reads_ids(model, stock):
        return (prompt := model.prompt(text)), prompt.embeds
    # The pass itself embeds the ids, and that is the call that a hook should see.
    return (prompt := model.prompt_as_loaded(text)), torch.tensor(prompt.ids, device=model.device)


def frame_inputs(
    model: Backbone,
    frames: Int[Tensor, "item frame codebook"],
    offset: int,
    prompts: Sequence[Prompt],
    stock: bool,
) -> Inputs:
    return frames[..., 0] if reads_ids(model, stock) else model.embed(frames, offset, prompts)


def left_padded(model: Backbone, rows: Sequence[Tokens]) -> tuple[Inputs, Int[Tensor, "item position"]]:
    """The rows as a batch, and its mask."""
    pad = partial(pad_sequence, batch_first=True, padding_side="left")
    padding = 0 if rows[0].is_floating_point() else cast(CausalLmBackbone, model).pad_id
    ones = [row.new_ones(len(row), dtype=torch.long) for row in rows]
    return pad(list(rows), padding_value=padding), pad(ones)


def arguments(model: Backbone, inputs: Inputs, mask: Int[Tensor, "item position"]) -> dict[str, Any]:
    """Of a pass over `inputs`, which are the last positions under `mask`."""
    last = (model.max_positions or 2**62) - 1  # a finished row may be carried past it
    return {
        "inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs,
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1)[:, -inputs.shape[1] :] - 1).clamp(0, last),
        "use_cache": False,
    }


def final_states(model: Backbone, inputs: dict[str, Any]) -> Float[Tensor, "item position width"]:
    """The stack's normalised output. The head does not run."""
    if not isinstance(model, CausalLmBackbone) or "input_ids" not in inputs:
        return model.stack(**inputs)[0]
    found: list[Tensor] = []

    def stop(_: nn.Module, arguments: tuple) -> None:
        found.append(arguments[0])
        raise StopPassError

    with model.head.register_forward_pre_hook(stop, prepend=True), suppress(StopPassError):
        model.lm(**inputs)
    if not found:
        raise StopPassError  # an earlier hook ended the pass
    return found[0]


def logits(model: Backbone, inputs: dict[str, Any]) -> Float[Tensor, "item position token"]:
    """In a cached pass, a language model may give the last position's alone, as under `generate`."""
    if not isinstance(model, CausalLmBackbone):
        return model.logits(model.stack(**inputs)[0])
    last = {"logits_to_keep": 1} if inputs["use_cache"] and model.lm._supports_logits_to_keep() else {}
    return model.lm(**inputs, **last).logits


def warn_of_split(model: Backbone) -> None:
    warnings.warn(
        f"Not all the takes fit in memory, so your hooks on {model.name} see several batches, in order.",
        stacklevel=2,
    )
