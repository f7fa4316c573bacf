"""study.json names checkpoints and files from the run folder. In memory, those paths are absolute."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mechinterp.store import places

Plan = dict[str, Any]
_PATHS = ("model", "voice", "stimuli", "audit", "judge", "likelihood_model")


def _with_paths(plan: Plan, changed: Callable[[str], str]) -> Plan:
    settings = plan["settings"]
    settings = settings | {name: changed(settings[name]) for name in _PATHS if settings.get(name)}
    settings |= {
        "name": places.label(settings["name"]),
        "other_judges": [changed(name) for name in settings["other_judges"]],
    }
    return plan | {"settings": settings, "judges": {changed(name): x for name, x in plan["judges"].items()}}


def as_stored(plan: Plan, folder: Path) -> Plan:
    tokens: dict[str, str] = {}

    read = {places.found(way, token, folder): (way, token) for way, token in plan.get("places", {}).items()}

    def way(source: str) -> str:
        if source in read and places.is_absent(source):  # what is known of it must outlast this machine
            tokens.update([read[source]])
            return read[source][0]
        if (relative := places.way_to(source, folder)) != source:
            token = places.remember(source)
            if tokens.setdefault(relative, token) != token:  # two distant files of one name
                tokens[relative := relative.replace(".../", f".../{token}/")] = token
        return relative

    return _with_paths(plan, way) | {"places": tokens}


def located(stored: Plan, folder: Path) -> Plan:
    tokens = stored.get("places", {})
    return _with_paths(stored, lambda way: places.found(way, tokens[way], folder) if way in tokens else way)
