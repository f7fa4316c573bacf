"""Llama-style blocks in fewer, larger calls. A decode step is so small that each call's overhead counts.

A fused block takes the same arguments as transformers' own, and uses its caches and attention
functions. It still calls its `mlp` and its attention's `o_proj`, where edits attach.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mechinterp.accel.agreement import agrees, noise
from mechinterp.accel.linear import fast_linear, joined_linear
from mechinterp.accel.overrides import is_altered, replacing_forwards
from mechinterp.device import free_bytes
from mechinterp.switch import fast_paths_are_on

_BLOCK_TYPES = ("Llama", "Qwen2", "Qwen3", "Csm")
_PARTS = {
    "self_attn": "{}Attention",
    "mlp": "{}MLP",
    "mlp.act_fn": "SiLUActivation",
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), "{}RMSNorm"),
    **dict.fromkeys((f"self_attn.{x}_proj" for x in "qkvo"), "Linear"),
    **dict.fromkeys((f"mlp.{x}_proj" for x in ("gate", "up", "down")), "Linear"),
}
_QWEN3_PARTS = dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), "{}RMSNorm")
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.05}
# Joined weights are copies, made only if this many would fit. A GPU's memory is better spent on rows.
_ROOM_FOR_COPIES = {"cpu": 2, "cuda": 6}


def _rms_norm(norm: Any) -> Callable[[Tensor], Tensor]:
    return partial(
        torch.rms_norm, normalized_shape=norm.weight.shape, weight=norm.weight, eps=norm.variance_epsilon
    )


def _joined_layers(block: Any) -> tuple[list[nn.Linear], list[nn.Linear]]:
    attention = block.self_attn
    return [attention.q_proj, attention.k_proj, attention.v_proj], [block.mlp.gate_proj, block.mlp.up_proj]


class _Fused:
    def __init__(self, block: Any, copy: bool) -> None:
        attention, config = block.self_attn, block.self_attn.config
        self._attention, self._mlp, self._config = attention, block.mlp, config
        self._output, self._down = attention.o_proj, block.mlp.down_proj
        self._query_key_value, self._gate_up = (joined_linear(x, copy) for x in _joined_layers(block))
        self._first_norm = _rms_norm(block.input_layernorm)
        self._second_norm = _rms_norm(block.post_attention_layernorm)
        self._heads = [config.num_attention_heads, config.num_key_value_heads]
        self._width = attention.head_dim
        self._signs = self._output.weight.new_ones(self._width)
        self._signs[: self._width // 2] = -1
        self._head_gains = None
        if hasattr(attention, "q_norm"):
            norms = zip((attention.q_norm, attention.k_norm), self._heads, strict=True)
            self._head_gains = torch.cat([norm.weight.expand(heads, 1, -1) for norm, heads in norms])

    def mlp(self, x: Float[Tensor, "item position width"]) -> Float[Tensor, "item position width"]:
        gate, up = self._gate_up(x).chunk(2, -1)
        return self._down(functional.silu(gate).mul_(up))

    def block(
        self,
        hidden_states: Float[Tensor, "item position width"],
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        **_: Any,
    ) -> Float[Tensor, "item position width"]:
        attention, width, shape = self._attention, self._width, hidden_states.shape[:2]
        projected = self._query_key_value(self._first_norm(hidden_states)).view(*shape, -1, width)
        # The heads of the queries and the keys are normalised and turned together.
        pair, value = projected.transpose(1, 2).tensor_split([sum(self._heads)], 1)
        if self._head_gains is not None:
            pair = torch.rms_norm(pair, (width,), eps=attention.q_norm.variance_epsilon) * self._head_gains
        cosines, sines = (x[:, None] for x in position_embeddings)
        pair = (pair * cosines).addcmul_(pair.roll(width // 2, -1), sines * self._signs)
        query, key = pair.split_with_sizes(self._heads, 1)
        if past_key_values is not None:
            key, value = past_key_values.update(key, value, attention.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS[self._config._attn_implementation]
        mixed = attend(attention, query, key, value, attention_mask, scaling=attention.scaling)[0]
        hidden_states = hidden_states + self._output(mixed.reshape(*shape, -1))
        return hidden_states + self._mlp(self._second_norm(hidden_states))


def called_part(block: nn.Module, path: str) -> nn.Module:
    """The part at `path`, or the one that gives its output while the block is fused."""
    fused = isinstance(getattr(block.forward, "__self__", None), _Fused)
    return block.get_submodule("self_attn.o_proj" if fused and path == "self_attn" else path)


def _can_fuse(block: Any) -> bool:
    """True for a block with exactly transformers' parts, none of which a fused one would wrongly pass by."""
    if (prefix := type(block).__name__.removesuffix("DecoderLayer")) not in _BLOCK_TYPES:
        return False
    parts = dict(block.named_modules())
    expected = {"": "{}DecoderLayer"} | _PARTS | (_QWEN3_PARTS if prefix == "Qwen3" else {})
    kinds = {name: type(part).__name__ for name, part in parts.items()}
    if kinds != {name: kind.format(prefix) for name, kind in expected.items()}:
        return False
    called = ("", "mlp", "mlp.down_proj", "self_attn.o_proj")
    return (
        block.self_attn.config._attn_implementation == "sdpa"
        and block.input_layernorm.weight.dtype in _TOLERANCE
        and all(type(part).__module__.startswith(("transformers.", "torch.nn.")) for part in parts.values())
        and not any(part.training or "forward" in vars(part) for part in parts.values())
        and not is_altered(part for name, part in parts.items() if name not in called)
    )


def _agrees(block: Any) -> bool:
    """On noise, at random rotary angles."""
    weight = block.input_layernorm.weight
    # A small input, since the norms undo that and it would otherwise drown what the block adds.
    x, angles = noise(2, 3, len(weight)).to(weight) / 100, noise(2, 3, block.self_attn.head_dim // 2).tile(2)
    rotary = angles.cos().to(weight), angles.sin().to(weight)

    def fast() -> Tensor:
        fused = _Fused(block, copy=False)
        with replacing_forwards({block.mlp: fused.mlp}):
            return fused.block(x, rotary)

    plain = partial(block, x, position_embeddings=rotary)
    return agrees(plain, f"a fused {type(block).__name__}", fast, plain, _TOLERANCE[weight.dtype])


class FastSteps:
    """Runs `modules` for many small steps. Its joined weights stay at one address, as graphs need."""

    @torch.no_grad()
    def __init__(self, modules: Iterable[nn.Module], pack: bool, fuse: bool = True) -> None:
        self._modules, self._pack, self._joined = list(modules), pack, list[nn.Module]()
        self._forwards: dict[nn.Module, Callable] = {}
        for module in self._modules if fuse and fast_paths_are_on() else ():
            blocks = [block for block in module.modules() if _can_fuse(block)]
            # One block stands for the rest. A check must not fire anyone's hook.
            # The verdict is this call's alone, since a user may patch transformers' functions at any time.
            sample = next((block for block in blocks if not is_altered(block.modules())), None)
            if sample is None or not _agrees(sample):
                continue
            layers = [layer for block in blocks for group in _joined_layers(block) for layer in group]
            device, size = layers[0].weight.device, sum(layer.weight.nbytes for layer in layers)
            copy = pack and _ROOM_FOR_COPIES[device.type] * size < free_bytes(device)
            self._joined += layers if copy else ()
            for block in blocks:
                fused = _Fused(block, copy)
                self._forwards |= {block: fused.block, block.get_submodule("mlp"): fused.mlp}

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            replacing_forwards(self._forwards),
            fast_linear(*self._modules, pack=self._pack, without=set(self._joined)),
        ):
            yield
