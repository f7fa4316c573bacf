"""The teacher-forced pass. Row t of everything it returns is the position that predicts frame t."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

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
from mechinterp.engine.hooks import Hooks, Intervention, Tap
from mechinterp.engine.points import OUTPUT, PATTERN, WEIGHINGS, Point, checked_layers
from mechinterp.engine.sites import Sites
from mechinterp.errors import UserError, out_of_memory
from mechinterp.switch import fast_paths_are_on
from mechinterp.take import Take

# Positions in one pass. More than this gains nothing on a CPU, and pads more.
MAX_POSITIONS = {"cpu": 1024, "cuda": 16_384}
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


def whole_pass(model: Backbone, take: Take, place: int = 0) -> tuple[dict[str, Any], Sites]:
    """The arguments of a pass over one take, and its sites."""
    checked_lengths(model, [take])
    prompt, sequence = sequence_of(model, take, as_stock=True)
    inputs = stock.arguments(model, *stock.left_padded(model, [sequence]))
    sites = Sites.of_rows([place], torch.arange(len(sequence))[None], [len(prompt)])
    return inputs, sites._replace(frames=sites.frames.where(sites.frames < len(take.frames), -1))


def _packing(
    model: Backbone,
    takes: dict[int, Take],
    prompts: Sequence[Prompt],
    sequences: Sequence[Tensor],
    hooks: Hooks,
) -> Packing | None:
    """Takes share a prompt up to its first edit, or its last position, which predicts a frame."""
    if (
        len(takes) == 1
        or hooks.needs_plain_path
        or not fast_paths_are_on()
        or is_altered(model.stack.modules())
    ):
        return None
    texts = [take.text for take in takes.values()]
    shareable = [min(len(x) - 1, hooks.first_in_prompt(i)) for i, x in zip(takes, prompts, strict=True)]
    packing = Packing(sequences, shareable, sorted(range(len(texts)), key=texts.__getitem__))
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
    positions, spans, columns, captures = torch.full((len(takes), longest), -1), [], [], []
    for row, (take, prompt, start) in enumerate(zip(takes.values(), prompts, starts, strict=True)):
        spans.append(slice(start + len(prompt) - 1, start + len(prompt) - 1 + len(take.frames)))
        positions[row, start : spans[-1].stop] = torch.arange(spans[-1].stop - start)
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

    kept: dict[Point, Tap] = {Point(x, OUTPUT): partial(keep_hidden, i) for i, x in enumerate(layers)}
    hooks = Hooks(model, {place: take.text for place, take in takes.items()}, edits, kept)
    taps = {x: partial(keep_attention, i) for i, x in enumerate(attention_layers)}
    for point in (point for point in hooks.points if point.place in WEIGHINGS and point.layer in taps):
        raise UserError(f"Attention that is edited at {point} cannot be stored. Read it with mi.activations.")
    packing = _packing(model, takes, prompts, sequences, hooks) if may_pack and not hooked else None
    sites = Sites.of_rows(list(takes), positions, list(map(len, prompts)))
    if packing:
        inputs, sites = packing.inputs, Sites(*map(packing.packed, sites))
    elif hooked:
        inputs = stock.arguments(model, *stock.left_padded(model, sequences))
    else:  # padding on the right is never attended to, so it needs no mask and shifts no position
        inputs = {"inputs_embeds": pad_sequence(list(sequences), batch_first=True), "use_cache": False}
    stop_after = None if final or hooked else max([*layers, *attention_layers])
    with attention_taps(model, taps, packing):
        output = hooks.run(inputs, sites, stock.final_states, stop_after)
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
    positions = MAX_POSITIONS[model.device.type]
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
