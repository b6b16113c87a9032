"""The private PyTorch APIs that weighing an optimizer needs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class ResultsSeen(TorchDispatchMode):
    """Shows `see` what each operation of this thread returns, below autograd."""

    def __init__(self, see: Callable[[Any], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._see(result)
        return result


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The public accessors refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()
