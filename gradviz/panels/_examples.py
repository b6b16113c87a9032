"""Hand-written backward passes for the gradcheck panel, right or subtly wrong."""

import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class Example:
    name: str
    forward: str
    backward: str

    def source(self) -> str:
        lines = [
            f"class {self.name}(torch.autograd.Function):",
            "    @staticmethod",
            "    def forward(ctx, x):",
            "        ctx.save_for_backward(x)",
            f"        return {self.forward}",
            "",
            "    @staticmethod",
            "    def backward(ctx, grad):",
            "        (x,) = ctx.saved_tensors",
            textwrap.indent(self.backward, " " * 8),
        ]
        return "\n".join(lines)


_SWISH = "s = x.sigmoid()\nreturn grad * (s + x * s * (1 - s))"

EXAMPLES = {
    "leaky ReLU: wrong below zero": Example(
        "LeakyReLU",
        "torch.where(x > 0, x, 0.1 * x)",
        "return torch.where(x > 0, grad, 0.01 * grad)",
    ),
    "Swish: right": Example("Swish", "x * x.sigmoid()", _SWISH),
    "Swish: misses the last 5 elements": Example(
        "Swish",
        "x * x.sigmoid()",
        _SWISH.replace("return", "result =") + "\nresult.view(-1)[-5:] = 0\nreturn result",
    ),
    "softmax: right": Example(
        "Softmax",
        "x.softmax(-1)",
        "y = x.softmax(-1)\nreturn y * (grad - (grad * y).sum(-1, True))",
    ),
    "softmax: only the diagonal": Example(
        "Softmax", "x.softmax(-1)", "y = x.softmax(-1)\nreturn grad * y * (1 - y)"
    ),
    "cube: off by a factor": Example("Cube", "x**3", "return grad * 2 * x**2"),
    "exp: wrong only at order 2": Example("Exp", "x.exp()", "return grad * x.detach().exp()"),
}
