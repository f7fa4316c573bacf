"""Ablations of how a model samples, written like "greedy" or "penalty=1.3"."""

import re

from mechinterp.errors import unknown

ORACLE = "oracle-duration"
_FIXED: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0.0},
    "repetition-aware": {"repetition_aware": 0.1},
    ORACLE: {},
}
_VALUED = {
    "penalty": "repetition_penalty",
    "temperature": "temperature",
    "top-k": "top_k",
    "top-p": "top_p",
    "repetition-aware": "repetition_aware",
    "duration-noise": "duration_noise",
    "rate": "rate",
    "steps": "steps",
    "guidance": "guidance",
}


def _is_condition(text: str) -> bool:
    name, _, value = text.partition("=")
    return text in _FIXED or (name in _VALUED and bool(re.fullmatch(r"[0-9]+(\.[0-9]+)?", value)))


def condition_changes(condition: str) -> dict[str, float]:
    """What a condition does to the sampling settings."""
    if not condition or condition in _FIXED:
        return _FIXED.get(condition, {})
    if not _is_condition(condition):
        raise unknown("condition", condition, [*_FIXED, *(f"{name}=NUMBER" for name in _VALUED)])
    name, _, value = condition.partition("=")
    return {_VALUED[name]: float(value)}
