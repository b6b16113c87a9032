"""Right gradients that are hard to check, each with the verdict that it should get.

A case is a function of a dtype that returns fn and its inputs. The labels are model-labelled.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from backwards import custom, randn


def values(dtype, *numbers):
    return torch.tensor(numbers, dtype=dtype)


def reentrant(dtype):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(3, 3)

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=True).tanh()

    return Block().to(dtype), randn(dtype, 2, 3)


def training_mode(dtype):
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.3), nn.Linear(4, 2)
    return nn.Sequential(*layers).to(dtype), randn(dtype, 5, 3)


def closed_over(dtype):
    matrix = randn(dtype, 4, 4)
    return lambda x: (x @ matrix).tanh(), randn(dtype, 2, 4)


def causal_attention(dtype):
    mask = torch.full((3, 3), -torch.inf, dtype=dtype).triu(1)
    return lambda x, mask: (x + mask).softmax(-1), (randn(dtype, 3, 3), mask)


def rounded_constant(dtype):
    def backward(g, y, x):
        return g * 1.1283792 * (-x * x).exp()

    return custom(torch.erf, backward), randn(dtype, 1500)


PASSING = {
    "reentrant_checkpoint": reentrant,
    "training_mode": training_mode,
    "closed_over": closed_over,
    "causal_attention": causal_attention,
    "rounded_constant": rounded_constant,
    "log_near_zero": lambda d: (torch.log, values(d, 1e-30, 1e-12, 1e-5, 1, 1e20)),
    "exp_over_its_range": lambda d: (torch.exp, values(d, -60, -1, 1e-20, 0, 30)),
    "tan_near_its_pole": lambda d: (torch.tan, values(d, 1.5707, -1.57, 0.3)),
    "fast_oscillation": lambda d: (lambda x: (3000 * x).sin(), randn(d, 6)),
    "sine_far_out": lambda d: (torch.sin, 1e5 + randn(d, 6)),
    "near_a_kink": lambda d: (torch.relu, values(d, 1e-9, -1e-9, 1)),
    "near_a_tie": lambda d: (lambda x: x.sort().values, values(d, 1, 1 + 1e-6, 0.5)),
    "stationary_point": lambda d: (lambda x: x**2 + x**3, torch.zeros(3, dtype=d)),
    "cancels_to_zero": lambda d: (lambda x: x.softmax(0).sum(), randn(d, 6)),
    "staircase": lambda d: (torch.floor, values(d, 0.3, 7.6, -2.2)),
    "saturated_softmax": lambda d: (lambda x: x.softmax(-1), 10 * randn(d, 4, 6)),
    "logsumexp_of_large": lambda d: (lambda x: x.logsumexp(0), 1000 + randn(d, 6)),
    "cast_down_inside": lambda d: (lambda x: x.float().tanh().to(d) * x, randn(d, 6)),
    "unused_input": lambda d: (lambda x, unused: x.exp(), (randn(d, 3), randn(d, 3))),
    "expanded_input": lambda d: (torch.sin, randn(d, 1, 3).expand(2, 3)),
    "sliced_input": lambda d: (lambda x: x.cumsum(0), randn(d, 6, 6)[1::2, 2:]),
    "one_tensor_twice": lambda d: (torch.mul, (randn(d, 3),) * 2),
    "returns_its_input": lambda d: (lambda x: (x, x[1:]), randn(d, 3)),
    "in_place": lambda d: (lambda x: x.mul_(2).sin_(), randn(d, 3)),
    "gradient_inside": lambda d: (
        lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0],
        randn(d, 3),
    ),
    "many_relus": lambda d: (torch.relu, randn(d, 4000)),
    "cross_entropy": lambda d: (F.cross_entropy, (randn(d, 64, 100), torch.randint(100, (64,)))),
    "ill_conditioned": lambda d: (torch.linalg.inv, values(d, [1, 1], [1, 1.01])),
    "sparse_gradient": lambda d: (nn.Embedding(4, 2, sparse=True).to(d), torch.tensor([1, 1, 3])),
    "recurrent": lambda d: (nn.GRU(2, 2).to(d), randn(d, 3, 2)),
}

UNDECIDED = {
    "relu_at_zero": ("kink", lambda d: (torch.relu, values(d, -1, 0, 2))),
    "abs_at_zero": ("kink", lambda d: (torch.abs, values(d, -1, 0, 2))),
    "tiny_kink": ("kink", lambda d: (lambda x: 1e-12 * x.relu(), values(d, -1, 0))),
    "three_way_tie": ("kink", lambda d: (torch.max, values(d, 2, 2, 1, 2))),
    "tie_along_a_dim": ("kink", lambda d: (lambda x: x.max(0).values, values(d, 2, 2, 1))),
    "tie_in_a_sort": ("kink", lambda d: (lambda x: x.sort().values, values(d, 2, 1, 2))),
    "at_a_step": ("kink", lambda d: (torch.floor, values(d, 0.5, 1))),
    "norm_of_zero": ("kink", lambda d: (torch.linalg.vector_norm, values(d, 0, 0))),
    "many_zeros": ("kink", lambda d: (torch.relu, randn(d, 3000).relu())),
    "many_zeros_summed": (
        "kink",
        lambda d: (lambda x: (x.relu() * torch.arange(3000).cos()).sum(), randn(d, 3000).relu()),
    ),
    "pooled_zeros": ("kink", lambda d: (nn.MaxPool2d(2), randn(d, 2, 30, 30).relu())),
    "sqrt_at_zero": ("nonfinite", lambda d: (torch.sqrt, values(d, 0, 1))),
    "outside_the_domain": ("nonfinite", lambda d: (torch.log, values(d, -1, 1))),
    "large_offset": (
        "imprecise",
        lambda d: (lambda x: x.sin() + 10 / torch.finfo(d).eps, randn(d, 4)),
    ),
    "half_precision": ("imprecise", lambda d: (torch.sin, randn(torch.bfloat16, 4))),
    "own_generator": ("nondeterministic", lambda d: (_own_noise(), randn(d, 4))),
}


def _own_noise():
    generator = torch.Generator().manual_seed(1)
    return lambda x: x * torch.rand(x.shape, generator=generator)
