"""The private PyTorch APIs that `stress` and `benchmark` need."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class ResultsSeen(TorchDispatchMode):
    """Shows `see` what each operation of this thread returns, below autograd."""

    def __init__(self, see: Callable[[Any], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._see(result)
        return result


def moved(batch: Any, device: torch.device) -> Any:
    """The tensors in any nest of tuples, lists and dicts."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The public accessors refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()
