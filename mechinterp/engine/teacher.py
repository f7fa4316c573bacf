"""The teacher-forced pass. Row t of everything it returns is the position that predicts frame t."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechinterp.accel.linear import fast_linear
from mechinterp.accel.overrides import is_altered
from mechinterp.accel.packing import Packing, shared_with_previous
from mechinterp.backbones.protocol import Backbone, Prompt, autoregressive
from mechinterp.device import steady_attention
from mechinterp.engine import batching, stock
from mechinterp.engine.attention import Attended, attention_taps
from mechinterp.engine.contexts import attends_plainly
from mechinterp.engine.hooks import Hooks, Intervention
from mechinterp.engine.points import OUTPUT, PATTERN, Point, checked_layers, point_of
from mechinterp.errors import UserError, out_of_memory
from mechinterp.switch import fast_paths_are_on
from mechinterp.take import Take

# Positions in one pass. More than this gains nothing on a CPU, and pads more.
_MAX_POSITIONS = {"cpu": 1024, "cuda": 16_384}
_WORTH_PACKING = 0.15  # of the positions


@dataclass
class Capture:
    take: Take
    text_spans: Sequence[tuple[int, int]]
    hidden: Float[Tensor, "layer frame width"]  # block outputs, before any final norm
    attention: Float[Tensor, "layer head frame text"]
    final: Float[Tensor, "frame width"] | None = None  # the stack's normalised output


def checked_take(take: Any) -> Take:
    if not isinstance(take, Take):
        hint = " Give one at a time, such as takes[0]." if isinstance(take, list | tuple) else ""
        raise UserError(f"Expected one mi.Take, not a {type(take).__name__}.{hint}")
    return take


def checked_frames(model: Backbone, take: Take) -> Int[Tensor, "frame codebook"]:
    frames = torch.tensor(checked_take(take).frames)
    frames = frames[:, None] if frames.ndim == 1 else frames
    sizes = model.codebook_sizes
    if frames.shape[1] != len(sizes):
        raise UserError(
            f"Take {take.id!r} has frames of shape {take.frames.shape}, but {model.name} needs "
            f"[frame, {len(sizes)}]."
        )
    if len(outside := ((frames < 0) | (frames >= torch.tensor(sizes))).nonzero()):
        frame, codebook = outside[0].tolist()
        raise UserError(
            f"Take {take.id!r} holds a token outside 0 to {sizes[codebook] - 1}: "
            f"{int(frames[frame, codebook])}, in frame {frame}."
        )
    return frames.to(model.device)


def sequence_of(
    model: Backbone, take: Take, as_stock: bool = False, end: int | None = -1
) -> tuple[Prompt, stock.Tokens]:
    """The prompt, and a pass's whole input: the prompt and the frames up to `end`, so all but the last."""
    prompt, opening = stock.prompt_inputs(model, take.text, as_stock)
    fed = stock.frame_inputs(model, checked_frames(model, take)[None, :end], 0, [prompt], as_stock)
    return prompt, torch.cat([opening, fed[0]])


def checked_lengths(model: Backbone, takes: Sequence[Take]) -> list[int]:
    with autoregressive(model).as_loaded.restored():  # once for all, since it looks at every module
        return [_checked_length(model, take) for take in takes]


def _checked_length(model: Backbone, take: Take) -> int:
    prompt = batching.checked_prompt(model, checked_take(take).text)
    if reason := batching.past_limit(model, prompt, len(checked_frames(model, take))):
        raise UserError(f"Take {take.id!r} is too long for {model.name}: {reason}.")
    return len(prompt) + len(take.frames)


def whole_pass(model: Backbone, take: Take) -> tuple[dict[str, Any], Int[Tensor, "1 position"]]:
    """The arguments of a pass over one take, and the frame that each position predicts, or -1."""
    checked_lengths(model, [take])
    prompt, sequence = sequence_of(model, take, as_stock=True)
    frames = torch.arange(len(sequence))[None] - len(prompt) + 1
    inputs = stock.arguments(model, *stock.left_padded(model, [sequence]))
    return inputs, frames.where((frames >= 0) & (frames < len(take.frames)), -1)


def _packing(
    model: Backbone, takes: Sequence[Take], prompts: Sequence[Prompt], sequences: Sequence[Tensor]
) -> Packing | None:
    """Takes share a prompt up to its last position, which predicts a frame and so may be edited."""
    if len(takes) == 1 or not fast_paths_are_on() or is_altered(model.stack.modules()):
        return None
    by_text = sorted(range(len(takes)), key=lambda i: takes[i].text)
    packing = Packing(sequences, [len(prompt) - 1 for prompt in prompts], by_text)
    return packing if packing.saving >= _WORTH_PACKING and attends_plainly(model, prompts[0].embeds) else None


def _empty_capture(
    model: Backbone, take: Take, prompt: Prompt, layers: int, attention_layers: int
) -> Capture:
    config, count = model.stack_config, len(take.frames)
    shape = attention_layers, getattr(config, "num_attention_heads", 0), count, len(prompt.text_positions)
    hidden = prompt.embeds.new_empty(layers, count, config.hidden_size)
    return Capture(take, prompt.text_spans, hidden, hidden.new_empty(shape, dtype=torch.float32))


def _all_finite(captures: Sequence[Capture]) -> bool:
    kept = [x for each in captures for x in (each.hidden, each.attention, each.final) if x is not None]
    return bool(torch.stack([x.sum(dtype=torch.float32) for x in kept]).isfinite().all())


def _pass(
    model: Backbone,
    takes: dict[int, Take],
    layers: list[int],
    attention_layers: list[int],
    edits: Sequence[Intervention],
    final: bool,
    hooked: bool,
    may_pack: bool = True,
) -> list[Capture]:
    prompts, sequences = zip(*(sequence_of(model, take, hooked) for take in takes.values()), strict=True)
    longest = max(map(len, sequences))
    starts = [longest - len(sequence) if hooked else 0 for sequence in sequences]
    frames, spans, columns, captures = torch.full((len(takes), longest), -1), [], [], []
    for row, (take, prompt, start) in enumerate(zip(takes.values(), prompts, starts, strict=True)):
        spans.append(slice(start + len(prompt) - 1, start + len(prompt) - 1 + len(take.frames)))
        frames[row, spans[-1]] = torch.arange(len(take.frames))
        columns.append(start + torch.tensor(prompt.text_positions, device=model.device, dtype=torch.long))
        captures.append(_empty_capture(model, take, prompt, len(layers), len(attention_layers)))

    def own(states: Float[Tensor, "item position width"], row: int) -> Float[Tensor, "frame width"]:
        return states[0, packing.span(row, spans[row])] if packing else states[row, spans[row]]

    def keep_hidden(slot: int, hidden: Float[Tensor, "item position width"]) -> None:
        for row, capture in enumerate(captures):
            capture.hidden[slot] = own(hidden, row)

    def keep_attention(slot: int, attended: Attended) -> None:
        for row, capture in enumerate(captures):
            capture.attention[slot] = attended.weights(row, spans[row], columns[row])

    hooks = Hooks(model, edits, {Point(x, OUTPUT): partial(keep_hidden, i) for i, x in enumerate(layers)})
    taps = {x: partial(keep_attention, i) for i, x in enumerate(attention_layers)}
    may_pack = may_pack and not hooked and not hooks.detours
    packing = _packing(model, [*takes.values()], prompts, sequences) if may_pack else None
    places = torch.tensor(list(takes))[:, None].expand_as(frames)
    if packing:
        inputs, places, frames = packing.inputs, packing.packed(places), packing.packed(frames)
    elif hooked:
        inputs = stock.arguments(model, *stock.left_padded(model, sequences))
    else:  # padding on the right is never attended to, so it needs no mask and shifts no position
        inputs = {"inputs_embeds": pad_sequence(list(sequences), batch_first=True), "use_cache": False}
    stop_after = None if final or hooked else max([*layers, *attention_layers])
    with attention_taps(model, taps, packing):
        output = hooks.run(inputs, places, frames, stock.final_states, stop_after)
    for row, capture in enumerate(captures):
        capture.final = None if output is None else own(output, row)
    # One take's NaN gets through the causal mask to the opening that it shares, and so to other takes.
    if packing and not _all_finite(captures):
        return _pass(model, takes, layers, attention_layers, edits, final, hooked, may_pack=False)
    return captures


def _common_opening(model: Backbone, takes: Sequence[Take]) -> int:
    """The positions that the first and last text share, and so most likely all between."""
    if len(texts := sorted(take.text for take in takes)) < 2:
        return 0
    return shared_with_previous([model.prompt(text).embeds[:-1] for text in (texts[0], texts[-1])])[1]


def teacher_force(
    model: Backbone,
    takes: Sequence[Take],
    layers: Sequence[int] = (),
    attention_layers: Sequence[int] = (),
    edits: Sequence[Intervention] = (),
    final: bool = False,
) -> Iterator[Capture]:
    """A capture of each take, longest first. Blocks past the last one wanted do not run.

    A model that the user has hooked runs every block, on the takes in their order, padded on the left.
    """
    lengths, hooked = checked_lengths(model, takes), model.is_hooked
    layers, attention_layers = checked_layers(model, layers), checked_layers(model, attention_layers, PATTERN)
    for chosen in (layers, attention_layers):
        if len(set(chosen)) < len(chosen):
            raise UserError(f"A layer is listed twice in {chosen}.")
    if not (layers or attention_layers or final):
        raise UserError("Nothing to capture: both layers and attention_layers are empty.")
    order = sorted(range(len(takes)), key=lambda i: 0 if hooked else -lengths[i])
    # A kept layer is a thirty-second of a block's working memory. Attention is a float a head and token.
    heads = getattr(model.stack_config, "num_attention_heads", 0) * len(attention_layers)
    per_position = batching.activation_bytes(model) * (1 + len(layers) // 16)
    row_bytes = [
        n * (per_position + 4 * heads * len(take.text)) for n, take in zip(lengths, takes, strict=True)
    ]
    positions = _MAX_POSITIONS[model.device.type]
    common = _common_opening(model, takes) if fast_paths_are_on() and not hooked else 0
    while order:
        # A shared opening is read once, though attention still spreads it over every row.
        own = max(lengths[order[0]] - common, -(-lengths[order[0]] // 4))
        rows = len(order) if hooked else max(1, positions // own)
        batch = {i: takes[i] for i in batching.first_batch(model, order, row_bytes, rows)}
        if hooked and len(batch) < len(order):
            stock.warn_of_split(model)
        try:
            with steady_attention(), fast_linear(model.stack):
                captures = _pass(model, batch, layers, attention_layers, edits, final, hooked)
        except torch.OutOfMemoryError:
            if len(batch) == 1 or hooked:  # a hook would see a second start
                raise out_of_memory(model.name) from None
            positions = len(batch) // 2 * own
            continue
        del order[: len(batch)]
        yield from captures
        del captures


def logits(model: Backbone, take: Take, edits: Sequence[Intervention] = ()) -> Float[Tensor, "frame token"]:
    """The logits for each frame's first codebook."""
    if not autoregressive(model).is_hooked:
        (capture,) = teacher_force(model, [take], edits=edits, final=True)
        return model.logits(cast(Tensor, capture.final)).float()
    hooks, (inputs, frames) = Hooks(model, edits), whole_pass(model, take)
    with torch.no_grad():
        return cast(Tensor, hooks.run(inputs, [0], frames, stock.logits))[frames >= 0].float()


def embeddings(model: Backbone, take: Take) -> Float[Tensor, "1 position width"]:
    """The stack's input for the prompt and every frame, for use with other tools.

    With T frames, the last T + 1 positions predict them, and then the decision to stop.
    """
    checked_lengths(model, [take])
    inputs = sequence_of(model, take, as_stock=True, end=None)[1][None]
    return inputs if inputs.is_floating_point() else model.stack.get_input_embeddings()(inputs)


def activations(
    model: Backbone, take: Take, names: Sequence[str], edits: Sequence[Intervention] = ()
) -> dict[str, Float[Tensor, "frame *width"]]:
    """What passes some TransformerLens hook points, at the positions that predict each frame."""
    inputs, frames = whole_pass(model, take)
    if isinstance(names, str):
        raise UserError(f"The hook points must be a list, such as [{names!r}].")
    points, found = {name: point_of(model, name) for name in names}, dict[Point, Tensor]()

    def keep(point: Point, states: Float[Tensor, "1 position *width"]) -> None:
        found[point] = states[frames >= 0]  # a copy, since some blocks go on to add in place

    hooks = Hooks(model, edits, {point: partial(keep, point) for point in points.values()})
    with fast_linear(model.stack):
        hooks.run(inputs, [0], frames, stock.final_states)
    return {name: found[point] for name, point in points.items()}
