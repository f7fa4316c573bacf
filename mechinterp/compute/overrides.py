"""Standing in for a module's `forward`, and telling when a user has got there first."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from torch import nn

# Whose hooks and stand-ins change no result. transformers' own lie idle unless it is asked for states.
_HARMLESS = ("transformers.", "mechinterp.compute.")


@contextmanager
def replacing_forwards(forwards: Mapping[nn.Module, Callable]) -> Iterator[None]:
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)


def _changes(module: nn.Module) -> list[Callable]:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return [*hooks, module.forward] if "forward" in vars(module) else hooks


def is_altered(modules: Iterable[nn.Module]) -> bool:
    """Whether a user has hooked any of these, or given one a `forward` of its own."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return True
    functions = (getattr(change, "func", change) for module in modules for change in _changes(module))
    return any(not str(getattr(function, "__module__", "")).startswith(_HARMLESS) for function in functions)
