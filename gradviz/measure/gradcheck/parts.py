"""The modules and custom Functions that a function calls, with the arguments that they got."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from gradviz.measure import internals
from gradviz.measure.gradcheck.subject import Subject

# A profile function sees these calls begin, under any alias, with nothing patched.
_MODULE_CALL = nn.Module.__call__.__code__
_FUNCTION_CALL = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]
_MOST_CALLS = {_MODULE_CALL: 8, _FUNCTION_CALL: 256}  # of any one, as in a loop


@dataclass(frozen=True)
class Part:
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def parts_of(subject: Subject) -> list[Part]:
    """Those that it calls directly. There are none to be seen while a profiler is running."""
    if sys.getprofile() is not None:
        return []
    parts: list[Part] = []
    with _watching(subject.call.module, parts), subject.running():
        return parts


@contextmanager
def _watching(whole: nn.Module | None, parts: list[Part]) -> Iterator[None]:
    inside: list[FrameType] = []
    calls: Counter[int] = Counter()

    def profile(frame: FrameType, event: str, _: object) -> None:
        if frame.f_code not in _MOST_CALLS:
            return
        if event == "return" and inside and inside[0] is frame:
            inside.clear()
        elif event == "call" and not inside:
            variables = frame.f_locals
            target, args = variables[frame.f_code.co_varnames[0]], variables["args"]
            if target is whole:
                return
            inside.append(frame)
            calls[id(target)] += 1
            if torch.is_grad_enabled() and calls[id(target)] <= _MOST_CALLS[frame.f_code]:
                if target is CheckpointFunction:  # it only runs its first argument
                    target, args = args[0], args[2:]
                parts.append(Part(target, *_copied((args, variables["kwargs"]))))

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def _copied(arguments: Any) -> Any:
    leaves, rebuild = internals.flatten(arguments)
    copies = {
        id(leaf): leaf.detach().clone().requires_grad_(leaf.requires_grad)
        for _, leaf in leaves
        if isinstance(leaf, Tensor)
    }
    return rebuild([copies.get(id(leaf), leaf) for _, leaf in leaves])
