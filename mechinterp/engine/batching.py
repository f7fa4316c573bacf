"""Batch sizes from the memory there is, and the limits that a text must respect."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, islice

from mechinterp.backbones.protocol import Backbone, Prompt, autoregressive
from mechinterp.device import free_bytes
from mechinterp.errors import UserError

MAX_TEXT_CHARACTERS = 1_000_000
_MEMORY_SHARE = 0.4
_STEP_OVERHEAD_BYTES = 32 << 20


def checked_text(text: str) -> str:
    if not isinstance(text, str) or not text:
        raise UserError(f"A text must be a non-empty string, not {text!r}.")
    if len(text) > MAX_TEXT_CHARACTERS:
        raise UserError(
            f"The text starting {text[:40]!r} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters."
        )
    return text


def checked_prompt(model: Backbone, text: str) -> Prompt:
    prompt = autoregressive(model).prompt(checked_text(text))
    if not len(prompt):
        raise UserError(f"The tokenizer of {model.name} makes no tokens of {text[:40]!r}.")
    if reason := past_limit(model, prompt, frames=1):
        raise UserError(f"The text starting {text[:40]!r} is too long for {model.name}: {reason}.")
    return prompt


def frames_of_room(model: Backbone, prompt: Prompt) -> float:
    """How many frames fit after the prompt. The last frame is never fed back."""
    room = model.max_positions - len(prompt) + 1 if model.max_positions else float("inf")
    return min(room, prompt.max_frames or room)


def past_limit(model: Backbone, prompt: Prompt, frames: int) -> str | None:
    """Why the model cannot take this prompt and that many frames, if it cannot."""
    tokens = len(prompt.text_positions)
    if model.max_text_tokens and tokens > model.max_text_tokens:
        return f"{tokens} text tokens, and the limit is {model.max_text_tokens}"
    if prompt.max_frames and frames > prompt.max_frames:
        return f"{frames} frames, and the limit is {prompt.max_frames}"
    if frames > frames_of_room(model, prompt):
        return f"{len(prompt) + frames - 1} positions, and the limit is {model.max_positions}"
    return None


def activation_bytes(model: Backbone) -> int:
    """A generous estimate of one block's working memory for one position."""
    return 32 * model.stack_config.hidden_size * model.dtype.itemsize


def cache_bytes(model: Backbone) -> int:
    """Keys and values for one position, with the cache's spare room."""
    config = model.stack_config
    heads = getattr(config, "num_attention_heads", 1)
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = head_width * (getattr(config, "num_key_value_heads", None) or heads)
    return 3 * len(model.blocks) * width * model.dtype.itemsize


def positions_worth_a_step(model: Backbone) -> int:
    """How many cached positions take as long to read as one step's weights and overhead."""
    weights = sum(weight.nbytes for weight in model.stack.parameters())
    return (weights + _STEP_OVERHEAD_BYTES) // cache_bytes(model)


def decoding_bytes(model: Backbone, prompt: int, frames: int) -> int:
    """One row's cache, its prompt's working memory, and a few copies of its logits."""
    logits = 16 * model.codebook_sizes[0]
    return cache_bytes(model) * (prompt + frames) + activation_bytes(model) * prompt + logits


def rows_that_fit(model: Backbone, row_bytes: int) -> int:
    return int(_MEMORY_SHARE * free_bytes(model.device) // row_bytes)


def first_batch(model: Backbone, order: Iterable[int], row_bytes: Sequence[int], max_rows: int) -> list[int]:
    """As much of `order` as fits in memory when every row is padded to the largest, and at least one."""
    rows = list(islice(order, max_rows))
    budget, largest = _MEMORY_SHARE * free_bytes(model.device), accumulate((row_bytes[i] for i in rows), max)
    return rows[: max(1, sum(count * size <= budget for count, size in enumerate(largest, 1)))]
