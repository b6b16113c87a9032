"""Steps to recover from a warm shock, measured apart from gradviz with plain PyTorch 2.13.

W = linspace(0.5, 1.5, 64) as 8×8, the loss ½‖W‖², and a rate of 0.01 (Adagrad 0.1, Adadelta 1).
"""

import importlib
from functools import partial

import torch

U, F, N = "unrecovered", "frozen", "nonfinite"
COLUMNS = ("control", "±1e3", "1e6", "1e10", "1e20", "1e21", "inf", "NaN")

# The bytes of state for each float32 weight, the float32 columns, and ±1e3 in float16.
TABLE = {
    "SGD": (0, (34, 270, 957, 1874, U, U, N, N), 270),
    "momentum": (4, (3, 69, 177, 355, 783, 853, N, N), 69),
    "ASGD": (4, (34, 270, 958, 1875, U, U, N, N), 271),
    "Adam": (8, (31, 1214, U, U, U, F, N, N), 1453),
    "AdamW": (8, (31, 994, U, U, U, F, N, N), 1453),
    "NAdam": (8, (35, 1214, U, U, U, F, N, N), U),
    "RAdam": (8, (169, 1588, U, U, U, F, N, N), 1863),
    "Adamax": (8, (35, U, U, U, U, U, N, N), U),
    "SparseAdam": (8, (31, 1214, U, U, N, N, N, N), N),
    "RMSprop": (4, (11, 588, 1827, U, U, F, N, N), 600),
    "Adagrad": (4, (11, U, U, U, F, F, N, N), F),
    "Adadelta": (8, (89, 242, 370, 545, F, F, N, N), F),
    "Adafactor": (0, (41, 452, U, U, N, N, N, N), N),
    "Muon": (4, (172, 193, 176, 177, 184, 204, N, N), 199),
    "Rprop": (8, (3, 4, 3, 3, 3, 3, 3, 4), 4),
    "LBFGS": (None, (1, U, 73, U, N, N, N, N), 2),
    "schedulefree.AdamWScheduleFree": (8, (61, 1788, U, U, U, F, N, N), U),
}
OTHERS = ("lion_pytorch.Lion", "prodigyopt.Prodigy")


def factory(name):
    if name == "momentum":
        return partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    module, _, kind = name.rpartition(".")
    return getattr(importlib.import_module(module or "torch.optim"), kind)


def agrees(expected, outcome, steps):
    """Counts may be off by 3% or one step, as rounding differs between processors."""
    if isinstance(expected, str):
        return outcome == expected
    return outcome == "recovered" and abs(steps - expected) <= max(1, 0.03 * expected)
