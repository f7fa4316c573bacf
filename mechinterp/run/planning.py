"""A study resolved against its model: the takes, budgets and layers that study.json records."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from statistics import median
from typing import Any

from mechinterp import judge, stimuli
from mechinterp.backbones.protocol import Backbone, Model, Prompt, Synthesiser, autoregressive
from mechinterp.device import dtype_name
from mechinterp.engine import batching
from mechinterp.engine.attention import can_tap_attention
from mechinterp.engine.points import checked_layers
from mechinterp.errors import UserError
from mechinterp.judge.counts import units_among
from mechinterp.judge.normalise import words_of
from mechinterp.stimuli import CONTROL, REPEATED, Item
from mechinterp.run import selection
from mechinterp.run.conditions import ORACLE, condition_changes
from mechinterp.run.settings import DEFAULT_ANALYSES, Study

_LIBRARIES = ("mechinterp", "torch", "transformers", "numpy", "scipy", "pandas", "h5py")
_BASE_BUDGET_S, _BUDGET_S_A_WORD = 10.0, 1.5  # about three times slow speech
_BASE_NEED_S, _BYTES_A_SECOND = 1.0, 13  # unhurried speech
_PAPER_FRAMES, _PAPER_EXTENSION_FRAMES = 2048, 8192
_MAX_STORED_WIDTH = 32_768  # layers x width up to which every block is stored
_MAX_STORED_HEADS = 320
_PAIRED_SETS = ("core", "extension", "custom")


def _words(item: Item) -> float:
    # Scripts without spaces have far fewer "words" than they take to say.
    return max(len(item.text.split()), len(item.text.encode()) / 8)


def frame_budget(study: Study, model: Backbone, item: Item, prompt: Prompt) -> int:
    tokens = len(prompt.text_positions)
    if model.frame_rate is None:
        return 2 * tokens + 32
    if study.budget_s:
        return math.ceil(study.budget_s * model.frame_rate)
    if study.method == "paper":
        return _PAPER_EXTENSION_FRAMES if item.set == "extension" else _PAPER_FRAMES
    return math.ceil((_BASE_BUDGET_S + _BUDGET_S_A_WORD * _words(item)) * model.frame_rate)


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


def _frames_needed(model: Model, item: Item, budget: int) -> int:
    """With less room than this, even a faultless take might not fit."""
    if model.frame_rate is None:
        return budget // 2
    return min(
        budget, math.ceil((_BASE_NEED_S + len(item.text.encode()) / _BYTES_A_SECOND) * model.frame_rate)
    )


def _oracle_seconds(study: Study, model: Synthesiser) -> dict[tuple[str, str, int], float]:
    """By set, template and k: the duration that the model gives the control, whether or not the study has it.

    The paper takes the median over the templates, which mixes in carriers of other lengths.
    """
    controls = [item for item in selection.items("core", study.stimuli) if item.family == CONTROL]
    seconds = {
        (item.set, item.template, item.k): model.free_seconds(item.text)
        for item in controls
        if not _refused(model, item)
    }
    if study.method != "paper":
        return seconds
    return {key: median(s for other, s in seconds.items() if other[::2] == key[::2]) for key in seconds}


def _refused(model: Synthesiser, item: Item) -> bool:
    try:
        return model.too_long(item.text) is not None
    except UserError:
        return True


def _planned(
    study: Study, model: Model, items: list[Item]
) -> Iterator[tuple[Item, dict[str, Any], str | None]]:
    """Each item with its budget or durations, and why it is too long, if it is."""
    if isinstance(model, Synthesiser):
        oracle = _oracle_seconds(study, model) if model.takes_duration else {}
        for item in items:
            seconds = oracle.get((item.set, item.template, item.k))
            yield item, {"oracle_s": seconds} if seconds else {}, model.too_long(item.text)
        return
    backbone = autoregressive(model)
    for item in items:
        prompt = backbone.prompt(item.text)
        budget = frame_budget(study, backbone, item, prompt)
        yield (
            item,
            {"max_frames": budget},
            batching.past_limit(backbone, prompt, _frames_needed(model, item, budget)),
        )


def _suited(study: Study, model: Model, items: list[Item]) -> Study:
    """Refuse what this model cannot do. One that only synthesises gets the behaviour alone by default."""
    if isinstance(model, Backbone):
        checked_layers(model, study.patching.layers or [])
    elif study.analyses == list(DEFAULT_ANALYSES):
        study = study.model_copy(update={"analyses": ["behavior"]})
    elif inside := [name for name in study.analyses if name not in ("behavior", "likelihood")]:
        raise UserError(
            f"{model.name} makes a whole utterance at once, so it has no states for {inside[0]}. Remove "
            "that analysis."
        )
    if ORACLE in study.conditions and not (isinstance(model, Synthesiser) and model.takes_duration):
        raise UserError(f"{model.name} cannot be given a duration. Remove the condition {ORACLE}.")
    offered = type(model.sampling).model_fields
    for name in (
        name for changes in (study.sampling, *map(condition_changes, study.conditions)) for name in changes
    ):
        if name not in offered:
            raise UserError(f"{model.name} has no setting {name}. It samples by: {', '.join(offered)}.")
    # The clip's own words can leak into a take, where they would be counted.
    said = words_of(model.voice.text) if model.voice else []
    for item in items:
        if leaked := units_among(said, item):
            raise UserError(
                f"The reference clip says {leaked[0]!r}, which item {item.id} counts. Choose another clip."
            )
    return study


def make_plan(study: Study, model: Model, items: list[Item]) -> dict[str, Any]:
    study, planned, past_limit = _suited(study, model, items), {}, {}
    for item, allowance, reason in _planned(study, model, items):
        if reason:
            past_limit[item.id] = reason
        else:
            planned[item.id] = asdict(item) | allowance
    # A twin left alone would tilt the gap. The further sets have many items in a cell, and no twins.
    cells = {
        (item.set, item.template, item.k): item.id
        for item in items
        if item.id in past_limit and item.set in _PAIRED_SETS
    }
    for item in items:
        if (
            item.id in planned
            and item.family in (REPEATED, CONTROL)
            and (twin := cells.get((item.set, item.template, item.k)))
        ):
            past_limit[item.id] = f"its twin {twin} is too long"
            del planned[item.id]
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
            "blocks": len(model.blocks) if isinstance(model, Backbone) else 0,
        },
        "sampling": model.sampling.updated(**study.sampling).model_dump(),
        "capture": _layers(study, model) if isinstance(model, Backbone) else {},
        "versions": {"stimuli": stimuli.VERSION, "judge": judge.VERSION}
        | {name: version(name) for name in _LIBRARIES},
        "selected": list(planned),
        "past_limit": past_limit,
        "items": planned,
    }
