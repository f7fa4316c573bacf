"""Passes laid out as transformers lays them out, which is what a user's own hook expects.

Each take has a row, padded on the left, and keeps it to the end. A language model is called whole,
on token ids, so that its embeddings, its head and the model itself see the same too.
"""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, cast

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from mechinterp.backbones.causal_lm import CausalLmBackbone
from mechinterp.backbones.protocol import Backbone, Draw, Prompt
from mechinterp.engine.hooks import Hooks, StopPassError


def prompts_of(model: Backbone, texts: Sequence[str]) -> list[Prompt]:
    """A language model embeds its ids in the pass itself, and that is the call that a hook should see."""
    with model.as_loaded.restored() if isinstance(model, CausalLmBackbone) else nullcontext():
        return [model.prompt(text) for text in texts]


def left_padded(
    model: Backbone, prompts: Sequence[Prompt], frames: Sequence[Int[Tensor, "frame codebook"]] = ()
) -> dict[str, Any]:
    """The arguments of a pass over each prompt, and then its frames if there are any."""
    if isinstance(model, CausalLmBackbone):
        name, padding = "input_ids", model.pad_id
        rows = [torch.tensor(prompt.ids, device=model.device) for prompt in prompts]
        later = [own[:, 0] for own in frames]
    else:
        name, padding, rows = "inputs_embeds", 0, [prompt.embeds for prompt in prompts]
        later = [model.embed(own[None], 0, [prompts[i]])[0] for i, own in enumerate(frames)]
    if later:
        rows = [torch.cat(pair) for pair in zip(rows, later, strict=True)]
    pad = partial(pad_sequence, batch_first=True, padding_side="left")
    mask = pad([torch.ones(len(row), dtype=torch.long, device=model.device) for row in rows])
    return {
        name: pad(rows, padding_value=padding),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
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


def all_logits(model: Backbone, inputs: dict[str, Any]) -> Float[Tensor, "item position token"]:
    if isinstance(model, CausalLmBackbone):
        return model.lm(**inputs).logits
    return model.logits(model.stack(**inputs)[0])


def warn_of_split(model: Backbone) -> None:
    warnings.warn(
        f"Not all the takes fit in memory, so your hooks on {model.name} see several batches, in order.",
        stacklevel=2,
    )


class StockContext:
    """A batch as `generate` holds it: the whole prompts in one pass, then a position a step."""

    def __init__(self, model: Backbone, prompts: Sequence[Prompt]) -> None:
        self._model, self._prompts, self._step = model, prompts, 0
        cache = DynamicCache(config=model.stack.config)
        self._inputs = left_padded(model, prompts)
        self._inputs.update(past_key_values=cache, use_cache=True)
        if isinstance(model, CausalLmBackbone) and model.lm._supports_logits_to_keep():
            self._inputs["logits_to_keep"] = 1

    def next_frame(
        self, hooks: Hooks, draw: Draw, takes: list[int], done: list[bool]
    ) -> tuple[Int[Tensor, "item codebook"], Bool[Tensor, " item"]]:
        """A row that is `done` predicts no frame, so no edit reaches it."""
        model, frames = self._model, torch.full(self._inputs["position_ids"].shape, -1)
        frames[~torch.tensor(done), -1] = self._step
        if not isinstance(model, CausalLmBackbone):
            hidden = cast(Tensor, hooks.run(self._inputs, takes, frames))
            return model.next_frame(hidden[:, -1], draw, self._prompts)
        logits = cast(Tensor, hooks.run(self._inputs, takes, frames, call=all_logits))
        token = draw.first(logits[:, -1]).masked_fill(torch.tensor(done, device=model.device), model.pad_id)
        return token[:, None], torch.isin(token, model.stop_ids)

    def feed(self, frame: Int[Tensor, "item codebook"]) -> None:
        model, inputs = self._model, self._inputs
        if isinstance(model, CausalLmBackbone):
            inputs["input_ids"] = frame
        else:
            inputs["inputs_embeds"] = model.embed(frame[:, None], self._step, self._prompts)
        inputs["attention_mask"] = nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        # A finished row may be carried past the model's last position.
        last = (model.max_positions or 2**62) - 1
        inputs["position_ids"] = (inputs["position_ids"][:, -1:] + 1).clamp(max=last)
        self._step += 1
