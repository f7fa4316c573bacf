"""The teacher-forced pass. Row t of everything it returns is the position that predicts frame t."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechinterp.backbones.protocol import Backbone, Prompt
from mechinterp.compute.device import steady_attention
from mechinterp.compute.linear import fast_linear
from mechinterp.compute.overrides import is_altered
from mechinterp.engine import batching
from mechinterp.engine.attention import Attended, attending_apart, attention_taps
from mechinterp.engine.contexts import attends_plainly
from mechinterp.engine.hooks import Hooks, Intervention
from mechinterp.engine.packing import Packing, shared_with_previous
from mechinterp.engine.points import OUTPUT, PATTERN, Point, checked_layers, point_of
from mechinterp.errors import UserError, out_of_memory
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


def checked_frames(model: Backbone, take: Take) -> Int[Tensor, "frame codebook"]:
    frames = torch.from_numpy(take.frames)
    frames = frames[:, None] if frames.ndim == 1 else frames
    sizes = model.codebook_sizes
    if frames.shape[1] != len(sizes):
        raise UserError(
            f"Take {take.id!r} has frames of shape {take.frames.shape}, but {model.name} needs "
            f"[frame, {len(sizes)}]."
        )
    if ((frames < 0) | (frames >= torch.tensor(sizes))).any():
        raise UserError(f"Take {take.id!r} holds a token outside 0 to {max(sizes) - 1}.")
    return frames.to(model.device)


def sequence_of(
    model: Backbone, take: Take, whole: bool = False
) -> tuple[Prompt, Float[Tensor, "position width"]]:
    """The prompt, and the stack's whole input: the prompt and every frame but the last, unless `whole`."""
    prompt = model.prompt(take.text)
    fed = model.embed(checked_frames(model, take)[None, : None if whole else -1], 0, [prompt])[0]
    return prompt, torch.cat([prompt.embeds, fed])


def checked_length(model: Backbone, take: Take) -> int:
    prompt = batching.checked_prompt(model, take.text)
    if reason := batching.past_limit(model, prompt, len(checked_frames(model, take))):
        raise UserError(f"Take {take.id!r} is too long for {model.name}: {reason}.")
    return len(prompt) + len(take.frames)


def _packing(
    model: Backbone, takes: Sequence[Take], prompts: Sequence[Prompt], sequences: Sequence[Tensor]
) -> Packing | None:
    """Takes share a prompt up to its last position, which predicts a frame and so may be edited."""
    if len(takes) == 1 or is_altered(model.stack.modules()):  # a user's hook expects a row a take
        return None
    by_text = sorted(range(len(takes)), key=lambda i: takes[i].text)
    packing = Packing(sequences, [len(prompt) - 1 for prompt in prompts], by_text)
    return packing if packing.saving >= _WORTH_PACKING and attends_plainly(model, prompts[0].embeds) else None


def _empty_capture(
    model: Backbone, take: Take, prompt: Prompt, layers: int, attention_layers: int
) -> Capture:
    config, count = model.stack.config.get_text_config(), len(take.frames)
    shape = attention_layers, getattr(config, "num_attention_heads", 0), count, len(prompt.text_positions)
    hidden = prompt.embeds.new_empty(layers, count, config.hidden_size)
    return Capture(take, prompt.text_spans, hidden, hidden.new_empty(shape, dtype=torch.float32))


def _all_finite(captures: Sequence[Capture]) -> bool:
    kept = (
        x for capture in captures for x in (capture.hidden, capture.attention, capture.final) if x is not None
    )
    return bool(torch.stack([x.sum(dtype=torch.float32) for x in kept]).isfinite().all())


def _pass(
    model: Backbone,
    takes: dict[int, Take],
    layers: list[int],
    attention_layers: list[int],
    edits: Sequence[Intervention],
    final: bool,
    may_pack: bool = True,
) -> list[Capture]:
    prompts, sequences = zip(*(sequence_of(model, take) for take in takes.values()), strict=True)
    frames, spans, captures = torch.full((len(takes), max(map(len, sequences))), -1), [], []
    for row, (take, prompt) in enumerate(zip(takes.values(), prompts, strict=True)):
        spans.append(slice(len(prompt) - 1, len(prompt) - 1 + len(take.frames)))
        frames[row, spans[-1]] = torch.arange(len(take.frames))
        captures.append(_empty_capture(model, take, prompt, len(layers), len(attention_layers)))
    columns = [torch.tensor(p.text_positions, device=model.device, dtype=torch.long) for p in prompts]

    def own(states: Float[Tensor, "item position width"], row: int) -> Float[Tensor, "frame width"]:
        return states[0, packing.span(row, spans[row])] if packing else states[row, spans[row]]

    def keep_hidden(slot: int, hidden: Float[Tensor, "item position width"]) -> None:
        for row, capture in enumerate(captures):
            capture.hidden[slot] = own(hidden, row)

    def keep_attention(slot: int, attended: Attended) -> None:
        for row, capture in enumerate(captures):
            capture.attention[slot] = attended.weights(row, spans[row], columns[row])

    hooks = Hooks(
        model, edits, {Point(x, OUTPUT): partial(keep_hidden, slot) for slot, x in enumerate(layers)}
    )
    taps = {x: partial(keep_attention, slot) for slot, x in enumerate(attention_layers)}
    packing = (
        _packing(model, [*takes.values()], prompts, sequences) if may_pack and not hooks.detours else None
    )
    places = torch.tensor(list(takes))[:, None].expand_as(frames)
    if packing:
        inputs, places, frames = packing.inputs, packing.packed(places), packing.packed(frames)
    else:  # padding on the right is never attended to, so it needs no mask and shifts no position
        inputs = {"inputs_embeds": pad_sequence(list(sequences), batch_first=True), "use_cache": False}
    stop_after = None if final else max([*layers, *attention_layers])
    with attention_taps(model, dict(taps)), attending_apart(model, packing) if packing else nullcontext():
        output = hooks.run(inputs, places, frames, stop_after)
    for row, capture in enumerate(captures):
        capture.final = None if output is None else own(output, row)
    # One take's NaN gets through the causal mask to the opening that it shares, and so to other takes.
    if packing and not _all_finite(captures):
        return _pass(model, takes, layers, attention_layers, edits, final, may_pack=False)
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
    """A capture of each take, longest first. Blocks past the last one wanted do not run."""
    layers, attention_layers = (
        checked_layers(model, layers),
        checked_layers(model, attention_layers, PATTERN),
    )
    for chosen in (layers, attention_layers):
        if len(set(chosen)) < len(chosen):
            raise UserError(f"A layer is listed twice in {chosen}.")
    if not (layers or attention_layers or final):
        raise UserError("Nothing to capture: both layers and attention_layers are empty.")
    lengths = [checked_length(model, take) for take in takes]
    order = sorted(range(len(takes)), key=lambda i: -lengths[i])
    # A kept layer is a thirty-second of a block's working memory. Attention is a float a head and token.
    heads = getattr(model.stack.config.get_text_config(), "num_attention_heads", 0) * len(attention_layers)
    per_position = batching.activation_bytes(model) * (1 + len(layers) // 16)
    row_bytes = [
        n * (per_position + 4 * heads * len(take.text)) for n, take in zip(lengths, takes, strict=True)
    ]
    positions, common = _MAX_POSITIONS[model.device.type], _common_opening(model, takes)
    while order:
        # A shared opening is read once, though attention still spreads it over every row.
        own = max(lengths[order[0]] - common, -(-lengths[order[0]] // 4))
        batch = next(batching.batches(model, order, row_bytes, max(1, positions // own)))
        try:
            with steady_attention(), fast_linear(model.stack):
                captures = _pass(model, {i: takes[i] for i in batch}, layers, attention_layers, edits, final)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise out_of_memory(model.name) from None
            positions = len(batch) // 2 * own
            continue
        del order[: len(batch)]
        yield from captures
        del captures


def embeddings(model: Backbone, take: Take) -> Float[Tensor, "1 position width"]:
    """The stack's input for the prompt and every frame, for use with other tools.

    With T frames, the last T + 1 positions predict them, and then the decision to stop.
    """
    checked_length(model, take)
    return sequence_of(model, take, whole=True)[1][None]


def activations(
    model: Backbone, take: Take, names: Sequence[str], edits: Sequence[Intervention] = ()
) -> dict[str, Float[Tensor, "frame *width"]]:
    """What passes some TransformerLens hook points, at the positions that predict each frame."""
    checked_length(model, take)
    points, found = {name: point_of(model, name) for name in names}, dict[Point, Tensor]()
    prompt, embeds = sequence_of(model, take)
    frames = (torch.arange(len(embeds)) - len(prompt) + 1).clamp(min=-1)[None]
    hooks = Hooks(model, edits, {point: partial(found.__setitem__, point) for point in points.values()})
    with fast_linear(model.stack):
        hooks.run({"inputs_embeds": embeds[None], "use_cache": False}, [0], frames)
    return {name: found[point][0, len(prompt) - 1 :][: len(take.frames)] for name, point in points.items()}
