"""Sesame's CSM, as transformers has it: a Llama over summed Mimi codes, with a depth decoder."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import CsmForConditionalGeneration, DynamicCache, GenerationConfig

from mechinterp.accel.depth import DepthDecoder
from mechinterp.backbones.causal_lm import load_tokenizer, shipped_sampling, text_tokens
from mechinterp.backbones.lookup import looked_up
from mechinterp.backbones.protocol import Backbone, Draw, Prompt, ignores_offset, whole_frame
from mechinterp.backbones.voice import Voice
from mechinterp.checkpoints.loading import (
    checkpoint_file,
    load_strictly,
    read_config,
    require_model_type,
    revision_of,
)
from mechinterp.sampling import Sampling

_SPEAKER, _DEPTH = "[0]", "depth_decoder_"


class CsmBackbone(Backbone):
    """Without a voice, each take finds one of its own."""

    architecture, cloning, refills = "csm", "optional", True

    def __init__(self, source: str, device: torch.device, dtype: torch.dtype) -> None:
        require_model_type(source, "csm", "CSM")
        self._net = load_strictly(CsmForConditionalGeneration, source, device, torch.float32)
        for name, weight in self._net.named_parameters():  # not the buffers: rotary ones need their precision
            if not name.startswith("codec_model."):
                weight.data = weight.data.to(dtype)
        self.tokenizer, self.revision, config = load_tokenizer(source), revision_of(source), self._net.config
        self.stack, self.head = self._net.backbone_model, self._net.lm_head
        self._codec = self._net.codec_model
        self.blocks, self.max_positions = self.stack.layers, config.max_position_embeddings
        self.codebook_sizes = (config.vocab_size,) * config.num_codebooks
        self.stop_ids = torch.tensor([config.codebook_eos_token_id], device=device)
        self.sample_rate, self.frame_rate = self._codec.config.sampling_rate, self._codec.config.frame_rate
        # Read here, since transformers drops these keys from a config that was once made from the model's.
        shipped = read_config(checkpoint_file(source, "generation_config.json"))
        depth = {key.removeprefix(_DEPTH): value for key, value in shipped.items() if key.startswith(_DEPTH)}
        self._depth_sampling = shipped_sampling(
            GenerationConfig.from_dict(depth | {"min_new_tokens": 0}), source
        )
        self._context = self.head.weight.new_zeros(0, config.hidden_size)

    @property
    def sampling(self) -> Sampling:
        return shipped_sampling(self._net.generation_config, self.name)

    @property
    def stepping_parts(self) -> Sequence[nn.Module]:
        return self.stack, self.head, self._net.depth_decoder

    def _turn(self, text: str) -> tuple[Float[Tensor, "position width"], dict[int, tuple[int, int]]]:
        before = self.tokenizer.bos_token + _SPEAKER
        ids, spans = text_tokens(
            self.tokenizer, before, text, self.tokenizer.eos_token, add_special_tokens=False
        )
        return looked_up(self._net.embed_text_tokens, ids), spans

    def clone(self, voice: Voice) -> None:
        codes = self._codec.encode(voice.at(self.sample_rate)[None, None].to(self.device)).audio_codes.mT
        spoken = self.stack.embed_tokens(torch.cat([codes, self.stop_ids.expand(1, 1, codes.shape[2])], 1))
        self._context = torch.cat([self._turn(voice.text)[0], spoken[0]])

    def prompt(self, text: str) -> Prompt:
        embeds, spans = self._turn(text)
        positions = [len(self._context) + at for at in spans]
        return Prompt(torch.cat([self._context, embeds]), positions, list(spans.values()))

    @ignores_offset
    def embed(
        self, frames: Int[Tensor, "item frame codebook"], offset: int, prompts: Sequence[Prompt]
    ) -> Float[Tensor, "item frame width"]:
        return self.stack.embed_tokens(frames)

    def next_frame(
        self, hidden: Float[Tensor, "item width"], draw: Draw, prompts: Sequence[Prompt]
    ) -> tuple[Int[Tensor, "item codebook"], Tensor]:
        first = draw.first(self.next_logits(hidden))
        frame = whole_frame(self._depth(), hidden, first, draw, self._depth_sampling)
        return frame, (frame[:, :-1] == self.stop_ids).all(1)  # upstream too leaves out the last codebook

    def _depth(self) -> DepthDecoder:
        depth = self._net.depth_decoder

        def upstream(
            hidden: Tensor, codebook: int, ids: Int[Tensor, "item 1"], cache: DynamicCache
        ) -> Tensor:
            opening = codebook == 1
            return depth(
                input_ids=nn.functional.pad(ids, (1, 0)) if opening else ids,  # a place for the stack's state
                backbone_last_hidden_state=hidden if opening else None,
                past_key_values=cache,
                use_cache=True,
                logits_to_keep=1,
            ).logits

        return DepthDecoder(
            depth.model,
            len(self.codebook_sizes),
            lambda codebook, codes: depth.model.embed_tokens(codes + codebook * depth.vocab_size),
            depth.model.inputs_embeds_projector,
            lambda codebook, state: state @ depth.codebooks_head.weight[codebook - 1],
            upstream,
        )

    def decode(
        self,
        frames: Int[Tensor, "frame codebook"],
        prompt: Prompt,
        hidden: Float[Tensor, "frame width"] | None = None,
    ) -> Float[np.ndarray, " sample"]:
        frames = frames[(frames < self._codec.config.codebook_size).all(1)]  # the few ids above have no sound
        if not len(frames):
            return np.zeros(0, np.float32)
        return self._codec.decode(frames.T[None]).audio_values.ravel().cpu().numpy()
