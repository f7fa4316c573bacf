"""A backbone as a TransformerLens model, and stored states as its `ActivationCache`."""

import copy
from typing import Any

import torch
from transformer_lens import ActivationCache
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoModelForCausalLM

from mechinterp.backbones.protocol import Backbone, autoregressive
from mechinterp.engine.points import OUTPUT, PATTERN, Point
from mechinterp.errors import UserError
from mechinterp.store.states import TakeStates


def to_transformer_lens(model: Backbone) -> Any:
    """A `TransformerBridge` over a copy of the stack and head. Feed it `mi.embeddings(model, take)`.

    It is a copy because TransformerLens replaces modules, and may fold weights, in place.
    """
    if (kind := autoregressive(model).stack.config.model_type) == "csm":
        raise UserError(f"TransformerLens has no adapter for {kind}. Edits, mi.activations and nnsight work.")
    stack, head, norm = copy.deepcopy((model.stack, model.head, model.head_norm))
    if norm:
        head.register_forward_pre_hook(lambda _, inputs: norm(*inputs))
    # The bridge wants a whole language model, and a speech stack need not come inside one.
    with torch.device("meta"):
        shell = AutoModelForCausalLM.from_config(stack.config)
    setattr(shell, shell.base_model_prefix, stack)
    shell.set_output_embeddings(head)
    return build_bridge_from_module(
        shell.eval(), type(shell).__name__, hf_config=shell.config, model_name=model.name
    )


def activation_cache(states: TakeStates, bridge: Any = None) -> Any:
    """One take's stored states, with a batch of one. Positions are frames; keys are text tokens."""
    cache = {}
    for layer, hidden in zip(states.layers, torch.from_numpy(states.hidden), strict=True):
        cache[str(Point(layer, OUTPUT))] = cache[f"blocks.{layer}.hook_out"] = hidden[None]
    for layer, pattern in zip(states.attention_layers, torch.from_numpy(states.attention), strict=True):
        cache[str(Point(layer, PATTERN))] = pattern[None]
    return ActivationCache(cache, bridge)
