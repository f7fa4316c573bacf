"""A study resolved against its model: the takes, budgets and layers that study.json records."""

import math
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from mechinterp import judge, stimuli
from mechinterp.backbones.protocol import Backbone, Prompt
from mechinterp.compute.device import dtype_name
from mechinterp.engine import batching
from mechinterp.engine.attention import can_tap_attention
from mechinterp.engine.points import checked_layers
from mechinterp.errors import UserError
from mechinterp.stimuli import Item
from mechinterp.study.settings import Study

_LIBRARIES = ("mechinterp", "torch", "transformers", "numpy", "scipy", "pandas", "h5py")
_BASE_BUDGET_S, _BUDGET_S_A_WORD = 10.0, 1.5  # about three times slow speech
_PAPER_FRAMES, _PAPER_EXTENSION_FRAMES = 2048, 8192
_MAX_STORED_WIDTH = 32_768  # layers x width up to which every block is stored
_MAX_STORED_HEADS = 320


def frame_budget(study: Study, model: Backbone, item: Item, prompt: Prompt) -> int:
    tokens = len(prompt.text_positions)
    if model.frame_rate is None:
        return 2 * tokens + 32
    if study.budget_s:
        return math.ceil(study.budget_s * model.frame_rate)
    if study.method == "paper":
        return _PAPER_EXTENSION_FRAMES if item.set == "extension" else _PAPER_FRAMES
    # Scripts without spaces have far fewer "words" than they take to say.
    words = max(len(item.text.split()), len(item.text.encode()) / 8)
    return math.ceil((_BASE_BUDGET_S + _BUDGET_S_A_WORD * words) * model.frame_rate)


def _layers(study: Study, model: Backbone) -> dict[str, list[int]]:
    config, depth = model.stack.config.get_text_config(), len(model.blocks)
    layers, attention = study.layers, study.attention_layers
    if layers is None:
        stride = math.ceil(depth * config.hidden_size / _MAX_STORED_WIDTH)
        layers = [*range(0, depth, stride), depth - 1]
    if attention is None and not can_tap_attention(model):
        attention = []
    elif attention is None:
        few = study.method == "paper" or depth * config.num_attention_heads > _MAX_STORED_HEADS
        attention = [0, depth // 3, 2 * depth // 3, depth - 1] if few else list(range(depth))
    elif attention and not can_tap_attention(model):
        raise UserError(f"{model.name}'s attention cannot be captured. Set attention_layers = [].")
    chosen = {"layers": layers, "attention_layers": attention}
    return {name: sorted(set(checked_layers(model, value))) for name, value in chosen.items()}


def make_plan(study: Study, model: Backbone, items: list[Item]) -> dict[str, Any]:
    checked_layers(model, study.patching.layers or [])
    planned, past_limit = {}, {}
    for item in items:
        prompt = model.prompt(item.text)
        budget = frame_budget(study, model, item, prompt)
        # With less room than this, even a faultless take might not fit.
        if reason := batching.past_limit(model, prompt, budget // 2):
            past_limit[item.id] = reason
        else:
            planned[item.id] = asdict(item) | {"max_frames": budget}
    if not planned:
        raise UserError(f"Every item is too long for {model.name}: {next(iter(past_limit.values()))}.")
    return {
        "settings": study.model_dump(mode="json"),
        "frozen": {"thresholds": study.patching.thresholds.model_dump()},
        "model": {
            "architecture": model.architecture,
            "revision": model.revision,
            "dtype": dtype_name(model.dtype),
            "device": model.device.type,
            "frame_rate": model.frame_rate,
            "blocks": len(model.blocks),
        },
        "sampling": model.sampling.updated(**study.sampling).model_dump(),
        "capture": _layers(study, model),
        "versions": {"stimuli": stimuli.VERSION, "judge": judge.VERSION}
        | {name: version(name) for name in _LIBRARIES},
        "selected": list(planned),
        "past_limit": past_limit,
        "items": planned,
    }


def differences(old: dict[str, Any], new: dict[str, Any], has_states: bool) -> list[str]:
    """The changes that would make new takes or states unlike those already in the folder."""
    pairs = [
        ("checkpoint revision", old["model"]["revision"], new["model"]["revision"]),
        ("precision", old["model"]["dtype"], new["model"]["dtype"]),
        ("method", old["settings"]["method"], new["settings"]["method"]),
        *((name, old["sampling"].get(name), value) for name, value in new["sampling"].items()),
    ]
    if pairs[0][1] != pairs[0][2]:
        pairs.insert(0, ("model", old["settings"]["name"], new["settings"]["name"]))
    if has_states:
        pairs += [(name, old["capture"][name], value) for name, value in new["capture"].items()]
    for item_id, item in new["items"].items():
        if was := old["items"].get(item_id):
            pairs.append((f"the text of {item_id}", was["text"], item["text"]))
            pairs.append((f"the target of {item_id}", was["target"], item["target"]))
            pairs.append((f"the budget in frames of {item_id}", was["max_frames"], item["max_frames"]))
    return [f"{name} was {was!r} and is now {now!r}" for name, was, now in pairs if was != now]
