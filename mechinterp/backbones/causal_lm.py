"""The shared part of families whose frames are the tokens of a transformers causal language model."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from mechinterp.backbones.lookup import looked_up
from mechinterp.backbones.protocol import Backbone, Prompt, ignores_offset
from mechinterp.checkpoints.loading import load_strictly, loading, revision_of
from mechinterp.errors import UserError
from mechinterp.sampling import Sampling

# Llama 3 chat templates insert today's date, which would change every prompt from day to day.
# This is the date that they fall back on.
TEMPLATE_DATE = "26 Jul 2024"
# Generation settings that the engine does not implement, with the value that turns each off.
_UNSUPPORTED = {
    "num_beams": 1,
    "typical_p": 1.0,
    "top_h": None,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": None,
    "sequence_bias": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
}


class CausalLmBackbone(Backbone):
    refills = True

    def __init__(self, source: str, device: torch.device, dtype: torch.dtype) -> None:
        self.lm = load_strictly(AutoModelForCausalLM, source, device, dtype)
        self.revision = revision_of(source)
        self.stack = self.lm.base_model
        config = self.lm.config.get_text_config()
        depth = config.num_hidden_layers
        lists = (m for m in self.stack.modules() if isinstance(m, nn.ModuleList))
        self.blocks = next((cast(Sequence[nn.Module], x) for x in lists if len(x) == depth), [])
        if not self.blocks:
            raise UserError(f"Cannot find the {depth} decoder blocks of {source!r}.")
        self.codebook_sizes = (config.vocab_size,)
        self.max_positions = getattr(config, "max_position_embeddings", None)

    @property
    def head(self) -> nn.Module:
        return self.lm.get_output_embeddings()

    @head.setter
    def head(self, module: nn.Module) -> None:
        self.lm.set_output_embeddings(module)

    @property
    def pad_id(self) -> int:
        """What transformers' `generate` feeds to a finished row."""
        choices = self.lm.generation_config.pad_token_id, *self.stop_ids[:1].tolist(), 0
        return next(x for x in choices if x is not None and 0 <= x < self.codebook_sizes[0])

    def embed_ids(self, ids: Sequence[int]) -> Float[Tensor, "position width"]:
        return looked_up(self.lm.get_input_embeddings(), ids)

    @ignores_offset
    def embed(
        self, frames: Int[Tensor, "item frame codebook"], offset: int, prompts: Sequence[Prompt]
    ) -> Float[Tensor, "item frame width"]:
        return self.lm.get_input_embeddings()(frames[..., 0])

    def tokenised_prompt(
        self, tokenizer: Any, before: str, text: str, after: str, add_special_tokens: bool
    ) -> Prompt:
        ids, spans = text_tokens(tokenizer, before, text, after, add_special_tokens)
        # transformers' repetition penalty covers the prompt too.
        return Prompt(self.embed_ids(ids), list(spans), list(spans.values()), penalised=ids, ids=ids)


def text_tokens(
    tokenizer: Any, before: str, text: str, after: str, add_special_tokens: bool
) -> tuple[list[int], dict[int, tuple[int, int]]]:
    """Tokenise a whole prompt at once: its ids, and by position the characters of `text`."""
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
    return encoding["input_ids"], {position: span for position, span in spans.items() if span[0] < span[1]}


def shipped_sampling(config: Any, model: str) -> Sampling:
    """What transformers' `generate` does under this generation config."""
    for name, off in _UNSUPPORTED.items():
        if getattr(config, name, None) not in (None, off, []):
            raise UserError(
                f"The generation config of {model!r} sets {name}, which the engine lacks. "
                "Pass sampling=mi.Sampling(...) to choose the settings yourself."
            )
    names = ["repetition_penalty"]
    if config.do_sample:
        names += ["temperature", "top_k", "top_p", "min_p"]
    given = {name: value for name in names if (value := getattr(config, name)) is not None}
    # Unless told otherwise, transformers is greedy, and samples from the top 50.
    return (Sampling(top_k=50) if config.do_sample else Sampling(temperature=0)).updated(**given)


def load_tokenizer(source: str) -> Any:
    with loading(source):
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def around_text(tokenizer: Any, messages: list[dict[str, str]], **options: bool) -> tuple[str, str]:
    """The chat template's output before and after the "{text}" in `messages`."""
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, date_string=TEMPLATE_DATE, **options)
    before, _, after = rendered.partition("{text}")
    return before, after
