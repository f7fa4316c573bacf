"""cosyvoice2.yaml. Upstream's loader calls whatever the file names; this one builds only its networks."""

import math
import re
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import yaml
from torch import nn

from mechinterp.errors import UserError
from mechinterp.store.tables import read_text


class Tagged(NamedTuple):
    tag: str
    value: Any


class _Loader(yaml.SafeLoader):
    """Keeps each tag as data."""


def _tagged(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> Tagged:
    if isinstance(node, yaml.MappingNode):
        return Tagged(tag, loader.construct_mapping(node, deep=True))
    return Tagged(tag, node.value if isinstance(node, yaml.ScalarNode) else None)


_Loader.add_multi_constructor("!", _tagged)
# The file is YAML 1.2, where 1e-06 is a number.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^-?[0-9]+[eE][-+]?[0-9]+$"), list("-0123456789")
)


class Recipe:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._root = yaml.load(read_text(path), _Loader)
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not valid YAML.") from error

    def get(self, *keys: str) -> Any:
        """The value at some nested keys, built if it is one of CosyVoice's networks."""
        node = self._root
        for key in keys:
            node = (node.value if isinstance(node, Tagged) else node)[key]
        return self._built(node)

    def _built(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {key: self._built(value) for key, value in node.items()}
        if isinstance(node, list):
            return [self._built(value) for value in node]
        if not isinstance(node, Tagged):
            return node
        if node.tag == "ref" and re.fullmatch(r"<\w+>(\s*\*\s*<\w+>)*", node.value):
            values = [self.get(name) for name in re.findall(r"\w+", node.value)]
            return values[0] if len(values) == 1 else math.prod(map(int, values))
        name = node.tag.removeprefix("new:")
        if name == "omegaconf.DictConfig":
            return resolve_name(name)(self._built(node.value["content"]))
        if re.fullmatch(r"cosyvoice\.(flow|hifigan|transformer)\.\w+\.[A-Z]\w+", name):
            network = resolve_name(name)
            if isinstance(network, type) and issubclass(network, nn.Module):
                return network(**self._built(node.value))
        raise UserError(
            f"{self._path} asks for !{node.tag}, which is not one of CosyVoice's networks. It was not run."
        )
