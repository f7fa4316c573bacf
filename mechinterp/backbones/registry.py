"""Model names. A family is an import string, so its libraries load only when it is used."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mechinterp.backbones import needs
from mechinterp.errors import UserError, unknown
from mechinterp.registered import imported, registry

if TYPE_CHECKING:
    import torch

    from mechinterp.backbones.protocol import Model


class Adapter(NamedTuple):
    """What loads one family of models."""

    path: str  # of its class
    supports: str = ""
    requires: tuple[needs.Need, ...] = ()
    audio_requires: tuple[needs.Need, ...] = ()  # its frames and states work without these


class Preset(NamedTuple):
    model: str
    licence: str  # of the weights


_HERE, _ALL, _SYNTHESIS = "mechinterp.backbones.", "synthesis, capture, patching", "synthesis"
ADAPTERS = {
    "demo": Adapter(_HERE + "demo.adapter:DemoBackbone", _ALL),
    "llasa": Adapter(_HERE + "llasa:LlasaBackbone", f"{_ALL}, voice"),
    "qwen3-tts": Adapter(_HERE + "qwen3_tts.adapter:Qwen3TtsBackbone", f"{_ALL}, voice"),
    "xtts": Adapter(_HERE + "xtts:XttsBackbone", f"{_ALL}, voice", (needs.XTTS,)),
    "cosyvoice2": Adapter(
        _HERE + "cosyvoice.adapter:CosyVoice2Backbone",
        f"{_ALL}, voice",
        (needs.extra("cosyvoice", "onnxruntime"),),
        (needs.COSYVOICE, needs.COSYVOICE_CHECKOUT),
    ),
    "csm": Adapter(_HERE + "csm:CsmBackbone", f"{_ALL}, voice"),
    "f5": Adapter("mechinterp.flow.f5:F5Synthesiser", f"{_SYNTHESIS}, voice, oracle duration"),
    "flow": Adapter("mechinterp.flow.trained:TrainedFlow", f"{_SYNTHESIS}, voice, oracle duration"),
    "vits": Adapter(_HERE + "vits:VitsSynthesiser", f"{_SYNTHESIS}, rate, duration noise"),
    "piper": Adapter(
        _HERE + "piper:PiperSynthesiser", f"{_SYNTHESIS}, rate, duration noise", (needs.PIPER, needs.ESPEAK)
    ),
    "text": Adapter(_HERE + "text:TextBackbone", "reading back, capture, patching"),
}
PRESETS = {
    "demo": Preset("demo:demo", "Apache-2.0"),
    "demo-twin": Preset("demo:demo-twin", "Apache-2.0"),
    "demo-letters": Preset("demo:demo-letters", "Apache-2.0"),
    "llasa-1b": Preset("llasa:HKUSTAudio/Llasa-1B", "CC BY-NC 4.0"),
    "llasa-3b": Preset("llasa:HKUSTAudio/Llasa-3B", "CC BY-NC 4.0"),
    "llasa-8b": Preset("llasa:HKUSTAudio/Llasa-8B", "CC BY-NC 4.0"),
    "qwen3-tts-0.6b": Preset("qwen3-tts:Qwen/Qwen3-TTS-12Hz-0.6B-Base", "Apache-2.0"),
    "qwen3-tts-1.7b": Preset("qwen3-tts:Qwen/Qwen3-TTS-12Hz-1.7B-Base", "Apache-2.0"),
    "xtts-v2": Preset("xtts:coqui/XTTS-v2", "CPML, non-commercial"),
    "cosyvoice2": Preset("cosyvoice2:FunAudioLLM/CosyVoice2-0.5B", "Apache-2.0"),
    "csm": Preset("csm:sesame/csm-1b", "Apache-2.0"),
    "f5-tts": Preset("f5:SWivid/F5-TTS", "CC BY-NC 4.0"),
    "vits": Preset("vits:facebook/mms-tts-eng", "CC BY-NC 4.0"),
    "piper": Preset("piper:en_US-ljspeech-medium", "each voice has its own"),
}


def adapters() -> dict[str, Adapter]:
    return {
        name: Adapter(x) if isinstance(x, str) else x for name, x in registry("backbones", ADAPTERS).items()
    }


def resolve(name: str) -> tuple[Adapter, str]:
    """A preset or "family:hub-id-or-folder", as its family and its source."""
    preset = PRESETS.get(name.lower())
    family, colon, source = (preset.model if preset else name).partition(":")
    if not colon:
        hint = "Other checkpoints are written family:hub-id-or-folder, as in llasa:./my-finetune."
        raise UserError(f"{unknown('model', name, PRESETS)} {hint}")
    known = adapters()
    if family.lower() not in known:
        raise unknown("model family", family, known)
    if not source:
        raise UserError(f"Name a Hub id or a folder after {name!r}.")
    if source.startswith((".", "/", "~")):
        source = str(Path(source).expanduser())
        if not Path(source).exists():
            raise UserError(f"Cannot load {name!r}: there is no folder {source}.")
    needs.require(name, known[family.lower()].requires)
    return known[family.lower()], source


def catalogue() -> list[dict[str, str]]:
    """Each preset, then each family that has none: its licence, what it supports and what it lacks here."""
    named = {preset.model.partition(":")[0] for preset in PRESETS.values()}
    known, rows = adapters(), []
    others = {f"{name}:SOURCE": Preset(f"{name}:", "") for name in known if name not in named}
    for name, preset in (PRESETS | others).items():
        family = known[preset.model.partition(":")[0]]
        missing = (need.command for need in (*family.requires, *family.audio_requires) if not need.is_met())
        install = " && ".join(dict.fromkeys(missing))
        rows.append(
            {"model": name, "licence": preset.licence, "supports": family.supports, "install": install}
        )
    return rows


def _checked_options(name: str, adapter: type, options: dict[str, Any]) -> None:
    offered = dict(list(inspect.signature(adapter).parameters.items())[3:])
    for option, value in options.items():
        if not offered:
            raise UserError(f"{name} has no options, so it cannot take {option!r}.")
        if option not in offered:
            raise unknown(f"option of {name}:", option, offered)
        if (default := offered[option].default) is not None and type(value) is not type(default):
            raise UserError(f"The option {option} must be like {default!r}, not {value!r}.")


def load(
    name: str,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype | None" = None,
    voice: str | Path | None = None,
    voice_text: str | None = None,
    **options: Any,
) -> "Model":
    """Load a preset or "family:hub-id-or-folder", on CUDA when there is one.

    `voice` is a reference clip to clone and `voice_text` its transcript. A family that needs one
    has a default, which the others take as voice="default". `options` are the family's own.
    """
    family, source = resolve(name)
    from mechinterp.backbones.voice import DEFAULT, Voice
    from mechinterp.device import pick_device, pick_dtype

    chosen, adapter = pick_device(device), imported(name, family.path)
    _checked_options(name, adapter, options)
    if (voice or voice_text) and adapter.cloning == "never":
        raise UserError(f"{name} cannot clone a voice. Remove voice and voice_text.")
    wants_voice = voice or voice_text or adapter.cloning == "always"
    reference = Voice.read(voice or DEFAULT, voice_text) if wants_voice else None
    model = adapter(source, chosen, pick_dtype(dtype or adapter.default_dtype, chosen), **options)
    model.name = name
    # Whatever changes a model's takes is part of its revision, so that runs and states record it.
    model.revision += "".join(f", {option} {value}" for option, value in sorted(options.items()))
    if reference:
        model.clone(reference)
        model.voice, model.revision = reference, f"{model.revision}, voice {reference.digest}"
    return model
