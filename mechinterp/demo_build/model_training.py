"""Train one Llama, then finish it twice: without long repeats, and with them."""

import copy
import math
from collections.abc import Iterator

import numpy as np
import torch
from rich.progress import Progress
from transformers import LlamaConfig, LlamaForCausalLM

from mechinterp.backbones.demo.lexicon import MAX_WORDS, STOP, Lexicon
from mechinterp.demo_build.utterances import training_batch

SHARED_STEPS = 7000
FINISHING_STEPS = 3500
LONG_RUN_SHARES = {"demo": 0.0, "demo-twin": 0.4}
_WORDS_A_STEP = 200


def new_model(lexicon: Lexicon) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=lexicon.vocab_size,
        hidden_size=128,
        intermediate_size=320,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=16_384,
        bos_token_id=None,
        eos_token_id=STOP,
    )
    return LlamaForCausalLM(config)


def _optimisers(model: LlamaForCausalLM) -> list[torch.optim.Optimizer]:
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
    norms = [p for p in model.parameters() if p.ndim == 1]
    groups = [
        {"params": [model.model.embed_tokens.weight], "lr": 0.02},
        {"params": [model.lm_head.weight, *norms], "lr": 0.003},
    ]
    return [
        torch.optim.Muon(matrices, lr=0.008, weight_decay=0.02),
        torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.01, fused=True),
    ]


def _length(step: int, rng: np.random.Generator) -> int:
    """Words an utterance. The limit grows, since alignment is learnt on short texts first."""
    limit = round(4 * (MAX_WORDS / 4) ** min(1, step / SHARED_STEPS))
    if rng.random() < 0.7:
        limit = min(limit, 56)
    return int(rng.integers(max(1, limit // 16), limit + 1))


def _train(
    model: LlamaForCausalLM,
    optimisers: list[torch.optim.Optimizer],
    lexicon: Lexicon,
    steps: range,
    long_run_share: float,
    name: str,
) -> None:
    rng = np.random.default_rng(steps.start)
    with Progress() as progress:
        task = progress.add_task(name, total=len(steps))
        for step in steps:
            remaining = SHARED_STEPS + FINISHING_STEPS - step
            scale = min((step + 1) / 100, 1, remaining / FINISHING_STEPS)
            length = _length(step, rng)
            rows = math.ceil(_WORDS_A_STEP / (length + 1) - 0.4)
            ids, labels = training_batch(lexicon, length, rows, long_run_share, rng)
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(ids, labels=labels, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for optimiser in optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = group.setdefault("peak_lr", group["lr"]) * scale
                optimiser.step()
                optimiser.zero_grad()
            progress.update(task, advance=1, description=f"{name}, loss {loss.item():.3f}")


def train_models(lexicon: Lexicon) -> Iterator[tuple[str, LlamaForCausalLM]]:
    torch.manual_seed(0)
    shared = new_model(lexicon)
    shared_optimisers = _optimisers(shared)
    _train(shared, shared_optimisers, lexicon, range(SHARED_STEPS), 0.0, "Shared training")
    for name, share in LONG_RUN_SHARES.items():
        model, optimisers = copy.deepcopy((shared, shared_optimisers))
        steps = range(SHARED_STEPS, SHARED_STEPS + FINISHING_STEPS)
        _train(model, optimisers, lexicon, steps, share, f"Finishing {name}")
        yield name, model
