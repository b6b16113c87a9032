"""Wrong backward passes, each beside its mended twin. The labels are model-labelled.

A case is a function of `wrong` and a dtype. It returns fn and its inputs, and may add keywords.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

PAIRS = {}


def pair(case):
    PAIRS[case.__name__] = case
    return case


def custom(forward, backward):
    """A Function from `forward(*inputs)` and `backward(grad, output, *inputs)`."""

    class Custom(Function):
        @staticmethod
        def forward(ctx, *inputs):
            output = forward(*inputs)
            ctx.save_for_backward(output, *inputs)
            return output

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Custom


def randn(dtype, *shape):
    return torch.randn(shape, dtype=dtype)


@pair
def output_taken_for_input(wrong, dtype):
    fn = custom(torch.tanh, lambda g, y, x: g * (1 - (x if wrong else y) ** 2))
    return fn, randn(dtype, 3, 4)


@pair
def saved_tensors_swapped(wrong, dtype):
    fn = custom(torch.mul, lambda g, y, a, b: (g * a, g * b) if wrong else (g * b, g * a))
    return fn, (randn(dtype, 5), randn(dtype, 5))


@pair
def loss_ignores_grad_output(wrong, dtype):
    fn = custom(lambda x: x.square().sum(), lambda g, y, x: 2 * x * (1 if wrong else g))
    return fn, randn(dtype, 6)


@pair
def loss_drops_the_sign_of_grad_output(wrong, dtype):
    fn = custom(lambda x: x.exp().sum(), lambda g, y, x: x.exp() * (g.abs() if wrong else g))
    return fn, randn(dtype, 6)


@pair
def grad_output_clipped(wrong, dtype):
    fn = custom(torch.exp, lambda g, y, x: y * (g.clamp(-5, 5) if wrong else g))
    return fn, randn(dtype, 6)


@pair
def broadcast_averaged(wrong, dtype):
    fn = custom(torch.add, lambda g, y, x, b: (g, g.mean(0) if wrong else g.sum(0)))
    return fn, (randn(dtype, 4, 3), randn(dtype, 3))


@pair
def none_for_the_weight(wrong, dtype):
    fn = custom(torch.mm, lambda g, y, x, w: (g @ w.T, None if wrong else x.T @ g))
    return fn, (randn(dtype, 4, 3), randn(dtype, 3, 2))


@pair
def square_weight_not_transposed(wrong, dtype):
    fn = custom(torch.mm, lambda g, y, x, w: (g @ (w if wrong else w.T), x.T @ g))
    return fn, (randn(dtype, 40, 40), randn(dtype, 40, 40))


@pair
def softmax_diagonal_only(wrong, dtype):
    def backward(g, y, x):
        return g * y * (1 - y) if wrong else y * (g - (g * y).sum(-1, keepdim=True))

    return custom(lambda x: x.softmax(-1), backward), 8 * randn(dtype, 3, 7)


@pair
def layer_norm_without_its_epsilon(wrong, dtype):
    def backward(g, y, x):
        spread = (x.var(-1, correction=0, keepdim=True) + (0 if wrong else 1e-5)).sqrt()
        return (g - g.mean(-1, keepdim=True) - y * (g * y).mean(-1, keepdim=True)) / spread

    return custom(lambda x: F.layer_norm(x, x.shape[-1:]), backward), 0.02 * randn(dtype, 3, 8)


@pair
def variance_by_the_other_count(wrong, dtype):
    fn = custom(torch.var, lambda g, y, x: g * 2 * (x - x.mean()) / (len(x) - (not wrong)))
    return fn, randn(dtype, 2000)


@pair
def gelu_by_the_other_formula(wrong, dtype):
    def backward(g, y, x):
        return torch.ops.aten.gelu_backward(g, x, approximate="tanh" if wrong else "none")

    return custom(F.gelu, backward), 2 * randn(dtype, 50)


@pair
def repeated_index_overwritten(wrong, dtype):
    index = torch.tensor([0, 2, 2, 4])

    def backward(g, y, x):
        return torch.zeros_like(x).index_put((index,), g, accumulate=not wrong)

    return custom(lambda x: x[index], backward), randn(dtype, 5, 3)


@pair
def last_block_skipped(wrong, dtype):
    def backward(g, y, x):
        done = len(x) // 256 * 256 if wrong else len(x)
        return F.pad((g * x.cos())[:done], (0, len(x) - done))

    return custom(torch.sin, backward), randn(dtype, 5000)


@pair
def slope_lost_below_zero(wrong, dtype):
    fn = custom(F.leaky_relu, lambda g, y, x: g * torch.where(x > 0, 1.0, 0 if wrong else 0.01))
    return fn, randn(dtype, 60, 60)


@pair
def clamp_not_masked(wrong, dtype):
    fn = custom(lambda x: x.clamp(-1, 1), lambda g, y, x: g if wrong else g * (x.abs() < 1))
    return fn, 2 * randn(dtype, 12)


@pair
def tiny_gradient_flipped(wrong, dtype):
    fn = custom(
        lambda x: 1e-12 * x.sin(), lambda g, y, x: g * x.cos() * (-1e-12 if wrong else 1e-12)
    )
    return fn, randn(dtype, 6)


@pair
def tiny_gradient_missing(wrong, dtype):
    return lambda x: 1e-12 * (x.detach() if wrong else x).sin(), randn(dtype, 6)


@pair
def huge_inputs(wrong, dtype):
    fn = custom(torch.square, lambda g, y, x: g * x * (2.02 if wrong else 2))
    return fn, 1e12 * randn(dtype, 6)


@pair
def epsilon_in_the_slope_of_log(wrong, dtype):
    fn = custom(torch.log, lambda g, y, x: g / (x + (1e-8 if wrong else 0)))
    return fn, torch.logspace(-8, 2, 11, dtype=dtype)


@pair
def small_output_ignored(wrong, dtype):
    class Both(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return 1e4 * x, 1e-4 * x.sin()

        @staticmethod
        def backward(ctx, large, small):
            return 1e4 * large + (0 if wrong else 1e-4 * small * ctx.saved_tensors[0].cos())

    return Both, randn(dtype, 5)


@pair
def unused_output_not_expected(wrong, dtype):
    class Both(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(not wrong)
            return 2 * x, 3 * x

        @staticmethod
        def backward(ctx, first, second):
            return 2 * first + 3 * second

    return Both, randn(dtype, 5)


@pair
def input_taken_as_contiguous(wrong, dtype):
    def backward(g, y, x):
        return g * (x.as_strided(x.shape, (x.shape[1], 1)) if wrong else x).cos()

    return custom(torch.sin, backward), randn(dtype, 4, 3).T


@pair
def grad_output_taken_as_contiguous(wrong, dtype):
    def backward(g, y, x):
        return (g if wrong else g.contiguous()).as_strided(g.shape, (g.shape[1], 1)) * y

    return custom(torch.exp, backward), randn(dtype, 4, 3)


@pair
def grad_output_overwritten(wrong, dtype):
    return custom(torch.exp, lambda g, y, x: g.mul_(y) if wrong else g * y), randn(dtype, 4)


@pair
def saved_output_overwritten(wrong, dtype):
    return custom(torch.exp, lambda g, y, x: y.data.mul_(g) if wrong else g * y), randn(dtype, 4)


@pair
def input_read_after_it_was_changed(wrong, dtype):
    class Square(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach() if wrong else x.clone()
            ctx.mark_dirty(x)
            return x.mul_(x)

        @staticmethod
        def backward(ctx, g):
            return 2 * g * ctx.x

    return Square, randn(dtype, 4)


@pair
def state_kept_on_the_class(wrong, dtype):
    class Sine(Function):
        @staticmethod
        def forward(ctx, x):
            (Sine if wrong else ctx).slope = x.cos()
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * (Sine if wrong else ctx).slope

    return Sine, randn(dtype, 4)


@pair
def needs_input_grad_misread(wrong, dtype):
    class Product(Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, g):
            a, b = ctx.saved_tensors
            return g * b, g * a if ctx.needs_input_grad[0 if wrong else 1] else None

    return Product, (randn(dtype, 4), randn(dtype, 4))


@pair
def too_few_gradients(wrong, dtype):
    fn = custom(torch.add, lambda g, y, a, b: g if wrong else (g, g))
    return fn, (randn(dtype, 3), randn(dtype, 3))


@pair
def dropout_mask_drawn_again(wrong, dtype):
    def backward(g, y, x):
        return g * 2 * ((torch.rand(x.shape) < 0.5) if wrong else (y != 0))

    return custom(lambda x: 2 * x * (torch.rand(x.shape) < 0.5), backward), randn(dtype, 20)


@pair
def nan_from_the_branch_not_taken(wrong, dtype):
    def fn(x):
        return torch.where(x > 0, (x if wrong else x.abs()).sqrt(), x)

    return fn, randn(dtype, 8)


@pair
def nan_at_a_removable_singularity(wrong, dtype):
    def fn(x):
        safe = x if wrong else torch.where(x == 0, 1, x)
        return torch.where(x == 0, 1, safe.sin() / safe)

    return fn, torch.tensor([-1.0, 0.0, 2.0], dtype=dtype)


@pair
def overflow_in_the_backward_only(wrong, dtype):
    fn = custom(F.softplus, lambda g, y, x: g * (x.exp() / (1 + x.exp()) if wrong else x.sigmoid()))
    large = 1.1 * math.log(torch.finfo(dtype).max)
    return fn, torch.tensor([-1.0, 1.0, large], dtype=dtype)


@pair
def product_divided_by_a_zero(wrong, dtype):
    def backward(g, y, x):
        others = torch.where(torch.eye(len(x), dtype=torch.bool), 1, x).prod(1)
        return g * ((y / x).nan_to_num() if wrong else others)

    return custom(torch.prod, backward), torch.tensor([2.0, 0.0, 3.0], dtype=dtype)


@pair
def wrong_beside_kinks(wrong, dtype):
    fn = custom(torch.relu, lambda g, y, x: g * (x > 0) * (1.01 if wrong else 1))
    return fn, randn(dtype, 3000).relu()


@pair
def tie_counted_for_each(wrong, dtype):
    fn = custom(torch.amax, lambda g, y, x: g * (x == y) / (1 if wrong else (x == y).sum()))
    return fn, torch.tensor([3.0, 1.0, 3.0, 3.0], dtype=dtype)


@pair
def tie_counted_for_both_inputs(wrong, dtype):
    def backward(g, y, a, b):
        return g * (a >= b), g * (b >= a if wrong else b > a)

    a, b = torch.tensor([[1.0, 2.0, 3.0], [0.0, 2.0, 5.0]], dtype=dtype)
    return custom(torch.maximum, backward), (a, b)


@pair
def conjugate_forgotten(wrong, dtype):
    fn = custom(torch.exp, lambda g, y, z: g * (y if wrong else y.conj()))
    return fn, randn(dtype.to_complex(), 4)


@pair
def sparse_product_doubled(wrong, dtype):
    dense = randn(dtype, 3, 2)
    fn = custom(lambda a: a @ dense.to(a.dtype), lambda g, y, a: (1 + wrong) * g @ dense.to(g).T)
    return fn, randn(dtype, 4, 3).relu().to_sparse()


@pair
def kernel_for_float32_only(wrong, dtype):
    def forward(x):
        assert x.dtype == torch.float32
        return x * x.sigmoid()

    def backward(g, y, x):
        return g * (y + x.sigmoid() * (1 - y)) * (1.01 if wrong else 1)

    return custom(forward, backward), randn(torch.float32, 40, 50)


@pair
def wrong_in_float32_only(wrong, dtype):
    def backward(g, y, x):
        return g * y * (1.02 if wrong and x.dtype == torch.float32 else 1)

    return custom(torch.exp, backward), randn(torch.float32, 7)


@pair
def float32_hidden_inside(wrong, dtype):
    fn = custom(
        lambda x: x.float().sin().to(x.dtype) + x,
        lambda g, y, x: g * (1 + x.cos() * (1.05 if wrong else 1)),
    )
    return fn, randn(dtype, 8)


@pair
def mean_of_many(wrong, dtype):
    fn = custom(
        lambda x: x.square().mean(), lambda g, y, x: g * x * (1 if wrong else 2) / x.numel()
    )
    return fn, randn(dtype, 4000)


@pair
def slope_saved_as_a_constant(wrong, dtype):
    fn = custom(torch.sin, lambda g, y, x: g * (x.detach() if wrong else x).cos())
    return fn, randn(dtype, 5), {"order": 2}


@pair
def half_precision_kernel(wrong, dtype):
    def backward(g, y, x):
        return g * x.sigmoid() * (1 + x * (1 - x.sigmoid())) * (1.04 if wrong else 1)

    half = torch.bfloat16 if dtype == torch.float32 else torch.float16
    return custom(F.silu, backward), randn(half, 50, 40), {"reference": F.silu}


@pair
def statistics_detached(wrong, dtype):
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(6))

        def forward(self, x):
            scale = x.square().mean(-1, keepdim=True).rsqrt()
            return x * (scale.detach() if wrong else scale) * self.weight

    return nn.Sequential(nn.Linear(4, 6), Norm()).to(dtype), randn(dtype, 3, 4)
