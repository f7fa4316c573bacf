"""Resolving a study against its model: which takes fit, with what budgets, and which layers are stored."""

import math
from collections.abc import Iterator
from importlib.metadata import version
from statistics import median

from mechinterp import api, judge, stimuli
from mechinterp.backbones.protocol import Backbone, Model, Prompt, Synthesiser, autoregressive
from mechinterp.device import dtype_name
from mechinterp.engine import batching
from mechinterp.engine.inside_attention import can_tap_attention
from mechinterp.engine.points import checked_layers
from mechinterp.errors import UserError
from mechinterp.judge.counts import units_among
from mechinterp.judge.normalise import words_of
from mechinterp.method import method_of
from mechinterp.repair import repair_of
from mechinterp.runs import selection
from mechinterp.runs.conditions import Condition
from mechinterp.runs.experiment import experiments
from mechinterp.runs.plan import Checkpoint, Layers, Plan, PlannedItem
from mechinterp.runs.settings import Study, default_analyses
from mechinterp.sampling import Sampling
from mechinterp.stimuli import CONTROL, REPEATED, Item, set_called

_LIBRARIES = ("mechinterp", "torch", "transformers", "numpy", "scipy", "pandas", "h5py")
_BASE_BUDGET_S, _BUDGET_S_A_WORD = 10.0, 1.5  # about three times slow speech
_BASE_NEED_S, _BYTES_A_SECOND = 1.0, 13  # unhurried speech
_MAX_STORED_WIDTH = 32_768  # layers x width up to which every block is stored
_MAX_STORED_HEADS = 320


def seconds_allowed(text: str) -> float:
    # Scripts without spaces have far fewer "words" than they take to say.
    words = max(len(text.split()), len(text.encode()) / 8)
    return _BASE_BUDGET_S + _BUDGET_S_A_WORD * words


def frame_budget(study: Study, model: Backbone, item: Item, prompt: Prompt) -> int:
    tokens = len(prompt.text_positions)
    if model.frame_rate is None:
        return 2 * tokens + 32
    if study.budget_s:
        return math.ceil(study.budget_s * model.frame_rate)
    if method_of(study.method).fixed_budget:
        return set_called(item.set).fixed_budget
    return math.ceil(seconds_allowed(item.text) * model.frame_rate)


def _layers(study: Study, model: Backbone) -> dict[str, list[int]]:
    config, depth = model.stack_config, len(model.blocks)
    layers, attention = study.layers, study.attention_layers
    if layers is None:
        stride = math.ceil(depth * config.hidden_size / _MAX_STORED_WIDTH)
        layers = [*range(0, depth, stride), depth - 1]
    if attention is None and not can_tap_attention(model):
        attention = []
    elif attention is None:
        few = (
            method_of(study.method).four_attention_layers
            or depth * config.num_attention_heads > _MAX_STORED_HEADS
        )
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
    sets = [name for name in ("core", *(study.sets or ())) if set_called(name).main]
    controls = [item for item in selection.items(sets, study.stimuli) if item.family == CONTROL]
    seconds = {
        (item.set, item.template, item.k): model.free_seconds(item.text)
        for item in controls
        if not _refused(model, item)
    }
    if not method_of(study.method).pooled_oracle:
        return seconds
    return {key: median(s for other, s in seconds.items() if other[::2] == key[::2]) for key in seconds}


def _refused(model: Synthesiser, item: Item) -> bool:
    try:
        return model.too_long(item.text) is not None
    except UserError:
        return True


def _planned(study: Study, model: Model, items: list[Item]) -> Iterator[tuple[PlannedItem, str | None]]:
    """Each item with its budget or duration, and why it is too long, if it is."""
    if isinstance(model, Synthesiser):
        oracle = _oracle_seconds(study, model) if model.takes_duration else {}
        for item in items:
            seconds = oracle.get((item.set, item.template, item.k))
            yield PlannedItem(**vars(item), oracle_s=seconds), model.too_long(item.text)
        return
    backbone = autoregressive(model)
    for item in items:
        budget = frame_budget(study, backbone, item, prompt := backbone.prompt(item.text))
        reason = batching.past_limit(backbone, prompt, _frames_needed(model, item, budget))
        yield PlannedItem(**vars(item), max_frames=budget), reason


def _require_suited(model: Model, condition: Condition, item: Item) -> None:
    offered = type(model.sampling).model_fields
    for name in (name for name in condition.sampling if name not in offered):
        raise UserError(f"{model.name} has no setting {name}. It samples by: {', '.join(offered)}.")
    if condition.oracle_duration and not (isinstance(model, Synthesiser) and model.takes_duration):
        raise UserError(f"{model.name} cannot be given a duration. Remove the condition {condition.name}.")
    if condition.text_repair:
        repair_of(condition.text_repair).check(model)
    elif condition.edits or condition.repair:
        backbone = autoregressive(model)
        if not callable(condition.edits):  # one frame shows a layer or a head that the model lacks
            api.generate(backbone, item.text, 0, 1, Sampling(), condition.edits_for(item, 0))


def _suited(study: Study, model: Model, items: list[Item]) -> Study:
    """Refuse what this model cannot do. One that only synthesises gets the default analyses that it can."""
    inside = [name for name, x in experiments(study.analyses).items() if x.needs_frames or x.needs_states]
    if inside and not isinstance(model, Backbone):
        if study.analyses != default_analyses():
            raise UserError(
                f"{model.name} makes a whole utterance at once, so it has no states for {inside[0]}. Remove "
                "that analysis."
            )
        study = study.model_copy(update={"analyses": [name for name in study.analyses if name not in inside]})
    if model.frame_rate is not None:
        study = study.model_copy(update={"judge": study.judge or model.default_judge})
    elif study.judge or study.other_judges:
        raise UserError(f"{study.name} writes text, so it needs no judge. Remove that setting.")
    for condition in filter(
        None, (Condition(sampling=study.sampling), *map(study.condition, study.conditions))
    ):
        _require_suited(model, condition, min(items, key=lambda item: len(item.text)))
    # The clip's own words can leak into a take, where they would be counted.
    said = words_of(model.voice.text) if model.voice else []
    for item in items:
        if leaked := units_among(said, item):
            raise UserError(
                f"The reference clip says {leaked[0]!r}, which item {item.id} counts. Choose another clip."
            )
    return study


def make_plan(study: Study, model: Model, items: list[Item], deaf_to: list[str]) -> Plan:
    study, reasons = _suited(study, model, items), dict(_planned(study, model, items))
    past_limit = {item.id: reason for item, reason in reasons.items() if reason}
    # A twin left alone would tilt the gap.
    cells = {(x.set, x.template, x.k): x.id for x in items if x.id in past_limit and set_called(x.set).paired}
    for item in (item for item in items if item.family in (REPEATED, CONTROL)):
        if twin := cells.get((item.set, item.template, item.k)):
            past_limit.setdefault(item.id, f"its twin {twin} is too long")
    if not (planned := {item.id: item for item in reasons if item.id not in past_limit}):
        raise UserError(f"Every item is too long for {model.name}: {next(iter(past_limit.values()))}.")
    fixed = (x.fixes(study.table(name)) for name, x in experiments().items() if x.fixes)
    checkpoint = Checkpoint(
        architecture=model.architecture,
        revision=model.revision,
        dtype=dtype_name(model.dtype),
        device=model.device.type,
        frame_rate=model.frame_rate,
        blocks=len(model.blocks) if isinstance(model, Backbone) else 0,
    )
    return Plan(
        settings=study,
        frozen={name: values for each in fixed for name, values in each.items()},
        model=checkpoint,
        sampling=model.sampling.updated(**study.sampling).model_dump(),
        capture=Layers(**_layers(study, model)) if isinstance(model, Backbone) else Layers(),
        versions={"stimuli": stimuli.VERSION, "judge": judge.VERSION, **{x: version(x) for x in _LIBRARIES}},
        selected=list(planned),
        past_limit=past_limit,
        items=planned,
        deaf_to=deaf_to,
    )
