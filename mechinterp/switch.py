"""The one switch for every fast path. With it off, each model runs as transformers or torch would run it."""

from types import TracebackType

_on = True  # for the whole process, since judges work in several threads


def fast_paths_are_on() -> bool:
    return _on


class fast_paths:
    """`fast_paths(False)` turns them all off: from now on, or for the length of a `with` block."""

    def __init__(self, on: bool) -> None:
        global _on
        self._was, _on = _on, bool(on)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        global _on
        _on = self._was
