"""The shared part of families whose frames are the tokens of a transformers causal language model."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from mechinterp.backbones.protocol import Backbone, Prompt
from mechinterp.compute.checkpoints import load_strictly, loading, revision_of
from mechinterp.errors import UserError

# Llama 3 chat templates insert today's date, which would change every prompt from day to day.
# This is the date that they fall back on.
TEMPLATE_DATE = "26 Jul 2024"


class CausalLmBackbone(Backbone):
    def __init__(self, source: str, device: torch.device, dtype: torch.dtype) -> None:
        self.lm = load_strictly(AutoModelForCausalLM, source, device, dtype)
        self.revision = revision_of(source)
        self.stack = self.lm.base_model
        self.head = self.lm.get_output_embeddings()
        config = self.lm.config.get_text_config()
        depth = config.num_hidden_layers
        lists = (m for m in self.stack.modules() if isinstance(m, nn.ModuleList))
        self.blocks = next((list(blocks) for blocks in lists if len(blocks) == depth), [])
        if not self.blocks:
            raise UserError(f"Cannot find the {depth} decoder blocks of {source!r}.")
        self.codebook_sizes = (config.vocab_size,)
        self.max_positions = getattr(config, "max_position_embeddings", None)

    def embed_ids(self, ids: Sequence[int]) -> Float[Tensor, "position width"]:
        return self.lm.get_input_embeddings()(torch.tensor(ids, device=self.device))

    def embed(
        self, frames: Int[Tensor, "item frame codebook"], offset: int, prompts: Sequence[Prompt]
    ) -> Float[Tensor, "item frame width"]:
        return self.lm.get_input_embeddings()(frames[..., 0])

    def tokenised_prompt(
        self, tokenizer: Any, before: str, text: str, after: str, add_special_tokens: bool
    ) -> Prompt:
        """Tokenise a whole prompt at once, and find the tokens that hold `text`."""
        encoding = tokenizer(
            before + text + after,
            add_special_tokens=add_special_tokens,
            return_offsets_mapping=True,
            verbose=False,
        )
        spans = {
            position: (max(start - len(before), 0), min(end - len(before), len(text)))
            for position, (start, end) in enumerate(encoding["offset_mapping"])
        }
        spans = {position: span for position, span in spans.items() if span[0] < span[1]}
        ids = encoding["input_ids"]
        # transformers' repetition penalty covers the prompt too.
        return Prompt(self.embed_ids(ids), list(spans), list(spans.values()), penalised=ids)


def load_tokenizer(source: str) -> Any:
    with loading(source):
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def around_text(tokenizer: Any, messages: list[dict[str, str]], **options: bool) -> tuple[str, str]:
    """The chat template's output before and after the "{text}" in `messages`."""
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, date_string=TEMPLATE_DATE, **options)
    before, _, after = rendered.partition("{text}")
    return before, after
