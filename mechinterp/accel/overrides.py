"""Standing in for a module's `forward`, and telling when a user has got there first."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

# Whose hooks and stand-ins change no result. transformers' own lie idle unless it is asked for states.
_IDLE_HOOKS, _OUR_FORWARDS = "transformers.utils.output_capturing", "mechinterp.accel."
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")


@contextmanager
def replacing_forwards(forwards: Mapping[nn.Module, Callable]) -> Iterator[None]:
    earlier = {module: vars(module)["forward"] for module in forwards if "forward" in vars(module)}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)
        for module, forward in earlier.items():
            vars(module)["forward"] = forward


def _written_in(function: Callable) -> str:
    """Not its `__module__`, which functools.wraps copies from the function that it replaces."""
    return getattr(getattr(function, "func", function), "__globals__", {}).get("__name__", "")


def _changes(module: nn.Module) -> list[Callable]:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    changes = hooks and [hook for hook in hooks if _written_in(hook) != _IDLE_HOOKS]
    forward = vars(module).get("forward")
    if forward is None or forward == MethodType(type(module).forward, module):  # the class's own, put back
        return changes
    return changes if _written_in(forward).startswith(_OUR_FORWARDS) else [*changes, forward]


def _has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, name) for name in _GLOBAL_HOOKS)


def is_altered(modules: Iterable[nn.Module]) -> bool:
    """Whether a user has hooked any of these, or given one a `forward` of its own."""
    return _has_global_hooks() or any(map(_changes, modules))


class _Makeup(NamedTuple):
    children: dict[str, nn.Module | None]
    changes: list[Callable]
    method: Callable  # the class's `forward`


class AsLoaded:
    """A model's modules as they were loaded, to tell what a user has since done to them."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self._makeups = {
            module: _Makeup(dict(module._modules), _changes(module), type(module).forward)
            for root in roots
            for module in root.modules()
        }

    def _changed(self) -> list[nn.Module]:
        return [
            module
            for module, makeup in self._makeups.items()
            if makeup != (module._modules, _changes(module), type(module).forward)
        ]

    def differs(self, parts: Iterable[nn.Module]) -> bool:
        """Whether anything is hooked or replaced. `parts` are those that the model now holds."""
        return _has_global_hooks() or bool(self._changed()) or any(x not in self._makeups for x in parts)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Set the user's changes aside, for passes that are the engine's own business."""
        with ExitStack() as undo:

            def swap(owner: Any, name: str, value: Any) -> None:
                undo.callback(vars(owner).__setitem__, name, vars(owner)[name])
                vars(owner)[name] = value

            for name in _GLOBAL_HOOKS if _has_global_hooks() else ():
                swap(nn.modules.module, name, OrderedDict())
            for module in self._changed():
                makeup = self._makeups[module]
                added = [change for change in _changes(module) if change not in makeup.changes]
                swap(module, "_modules", module._modules | makeup.children)
                for name in _HOOKS:
                    hooks = getattr(module, name).items()
                    swap(module, name, OrderedDict((key, hook) for key, hook in hooks if hook not in added))
                if vars(module).get("forward") in added:
                    undo.callback(vars(module).__setitem__, "forward", vars(module).pop("forward"))
            yield
