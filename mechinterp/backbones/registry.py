"""Model names. A family is an import string, so its libraries load only when it is used."""

from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from mechinterp.errors import UserError, unknown

if TYPE_CHECKING:
    import torch

    from mechinterp.backbones.protocol import Backbone

FAMILIES = {
    "demo": "mechinterp.backbones.demo.adapter:DemoBackbone",
    "llasa": "mechinterp.backbones.llasa:LlasaBackbone",
    "text": "mechinterp.backbones.text:TextBackbone",
}
PRESETS = {
    "demo": "demo:demo",
    "demo-twin": "demo:demo-twin",
    "llasa-1b": "llasa:HKUSTAudio/Llasa-1B",
    "llasa-3b": "llasa:HKUSTAudio/Llasa-3B",
    "llasa-8b": "llasa:HKUSTAudio/Llasa-8B",
}
ENTRY_POINT_GROUP = "mechinterp.backbones"


def families() -> dict[str, str]:
    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)} | FAMILIES


def resolve(name: str) -> tuple[str, str]:
    """A preset or "family:hub-id-or-folder", as the adapter's import string and the source."""
    family, colon, source = PRESETS.get(name.lower(), name).partition(":")
    if not colon:
        hint = "Other checkpoints are written family:hub-id-or-folder, as in llasa:./my-finetune."
        raise UserError(f"{unknown('model', name, PRESETS)} {hint}")
    known = families()
    if family.lower() not in known:
        raise unknown("model family", family, known)
    if not source:
        raise UserError(f"Name a Hub id or a folder after {name!r}.")
    if source.startswith((".", "/", "~")):
        source = str(Path(source).expanduser())
        if not Path(source).is_dir():
            raise UserError(f"Cannot load {name!r}: there is no folder {source}.")
    return known[family.lower()], source


def load(
    name: str, device: "str | torch.device | None" = None, dtype: "str | torch.dtype | None" = None
) -> "Backbone":
    """Load a preset or "family:hub-id-or-folder", on CUDA when there is one."""
    adapter, source = resolve(name)
    from mechinterp.compute.device import pick_device, pick_dtype

    chosen = pick_device(device)
    model: Backbone = resolve_name(adapter)(source, chosen, pick_dtype(dtype, chosen))
    model.name = name
    return model
