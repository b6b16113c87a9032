"""The private PyTorch APIs that only gradcheck uses."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn
from torch.utils import _pytree


def flatten(
    tree: Any, with_paths: bool = True
) -> tuple[list[tuple[str, Any]], Callable[[list[Any]], Any]]:
    """Each leaf with its path, such as `[0]['mask']`, and the function that puts leaves back."""
    leaves, structure = _pytree.tree_flatten(tree)
    paths = [f"[{at}]" for at in range(len(leaves))]
    if with_paths:
        with suppress(ValueError):  # a container that was registered without names for its children
            paths = [_pytree.keystr(path) for path, _ in _pytree.tree_flatten_with_path(tree)[0]]
    return list(zip(paths, leaves, strict=True)), lambda new: _pytree.tree_unflatten(new, structure)


def registries(module: nn.Module) -> tuple[Any, Any]:
    """The mappings that a module looks its own parameters and buffers up in."""
    return module._parameters, module._buffers
