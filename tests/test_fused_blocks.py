"""Fused blocks against transformers' own, and the changes to a model that they must not pass by."""

import pytest
import torch
import transformers as tf
from torch import nn
from transformers.models.llama import modeling_llama

import mechinterp as mi
from mechinterp.accel import linear
from mechinterp.accel.fused_blocks import FastSteps
from mechinterp.engine import decode, scheduling
from tests.conftest import DEVICES

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 8}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
CONFIGS = {
    "llama": tf.LlamaConfig(**SHAPE, attention_bias=True, mlp_bias=True),
    "qwen2": tf.Qwen2Config(**SHAPE),
    "qwen3": tf.Qwen3Config(
        **SHAPE, head_dim=16, use_sliding_window=True, sliding_window=3, max_window_layers=1
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_fused_stack_equals_transformers(kind, pack, device, monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 0)
    torch.manual_seed(0)
    stack = tf.AutoModel.from_config(CONFIGS[kind]).eval().requires_grad_(False).to(device)
    for weight in stack.parameters():  # so that no gain is 1 and no bias is 0
        weight.normal_(0, 0.3)
    x, cache = torch.randn(2, 7, 32, device=device), tf.DynamicCache(config=stack.config)
    expected = stack(inputs_embeds=x)[0]
    with FastSteps([stack], pack).active():
        assert all("forward" in vars(block) for block in stack.layers)
        parts = [stack(inputs_embeds=part, past_key_values=cache)[0] for part in x.split([5, 1, 1], 1)]
    torch.testing.assert_close(torch.cat(parts, 1), expected, atol=1e-4, rtol=1e-4)
    assert not any("forward" in vars(module) for module in stack.modules())


def greedy(model, plain):
    jobs = [decode.Job("t", "abc", 0, 20)]
    return next(scheduling.generate_batches(model, jobs, mi.Sampling(temperature=0), plain=plain))[
        0
    ].frames.tolist()


CHANGES = {
    "another activation": lambda block: setattr(block.mlp, "act_fn", nn.Tanh().eval()),
    "no mlp": lambda block: setattr(block, "mlp", nn.Identity().eval()),
    "no norm": lambda block: setattr(block, "input_layernorm", nn.Identity().eval()),
    "a hook": lambda block: block.self_attn.v_proj.register_forward_hook(lambda _, __, output: -output),
    "its own forward": lambda block: setattr(block.mlp.up_proj, "forward", block.mlp.gate_proj.forward),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_users_change_to_a_block_takes_effect(checkpoints, change):
    model = mi.load(checkpoints["llama"], "cpu")
    before = greedy(model, plain=False)
    CHANGES[change](model.blocks[1])
    assert greedy(model, plain=False) == greedy(model, plain=True) != before


def test_a_block_that_computes_something_else_is_not_fused(llama, monkeypatch):
    greedy(llama, plain=False)
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x)
    with pytest.warns(UserWarning, match="without a fused LlamaDecoderLayer: it differs"):
        assert greedy(llama, plain=False) == greedy(llama, plain=True)


def test_the_later_codebooks_are_causal_under_eager_attention(families):
    model = mi.load(families["csm"], "cpu")
    expected = greedy(model, plain=False)
    model._net.depth_decoder.set_attn_implementation("eager")
    assert greedy(model, plain=False) == expected
