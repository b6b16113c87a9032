"""gradcheck at real sizes: a million elements, 250 modules and a pretrained ResNet-50.

python benchmarks/gradcheck_scale.py [needle] [right] [torch] [layers] [resnet]
"""

import re
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import gradviz

DTYPES = (torch.float64, torch.float32)


def counted(factor=1.0, position=slice(None), only=None):
    """sin, whose gradient is `factor` times too large at `position`, and a list of its calls."""
    calls = []

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            calls.append(None)
            assert only in (None, x.dtype)
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            result = grad * ctx.saved_tensors[0].cos()
            result[position] *= factor
            return result

    return lambda x: Sine.apply(x), calls


def timed(fn, inputs, **options):
    start = time.process_time()
    return gradviz.gradcheck(fn, inputs, progress=False, **options), time.process_time() - start


def needle():
    for dtype, only, factor in (
        (torch.float64, None, 1.01),
        (torch.float32, None, 1.01),
        (torch.float32, torch.float32, 1.1),
    ):
        located, counts, times = 0, [], []
        for seed in range(5):
            torch.manual_seed(seed)
            x, position = torch.randn(10**6, dtype=dtype), int(torch.randint(10**6, ()))
            fn, calls = counted(factor, position, only)
            result, seconds = timed(fn, x, seed=seed)
            located += list(result.mismatches["index"]) == [(position,)]
            counts.append(len(calls))
            times.append(seconds)
        print(
            f"{dtype}{' only' if only else ''}, {factor - 1:.0%} wrong: {located} of 5 located, "
            f"in {min(counts)} to {max(counts)} calls and at most {max(times):.1f} s"
        )


def right():
    for dtype, only in ((torch.float64, None), (torch.float32, None), (torch.float32,) * 2):
        fn, calls = counted(only=only)
        result, seconds = timed(fn, torch.randn(10**6, dtype=dtype))
        kind = f"{dtype}{' only' if only else ''}"
        print(f"{kind}: {result.verdict} in {len(calls)} calls and {seconds:.1f} s")
    for size in (10**6, 2 * 10**6, 4 * 10**6):
        subprocess.run([sys.executable, __file__, "memory", str(size)], check=True)


def peak_kib():
    """On Linux. getrusage would count the peak of the process that started this one."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory(size):
    timed(torch.sin, torch.randn(3))
    before = peak_kib()
    assert timed(torch.sin, torch.randn(size))[0]
    grown = (peak_kib() - before) * 1024
    print(f"{size:,} elements: {grown / 2**20:.0f} MiB more at the peak, {grown / size:.0f} B each")


def torchs(fn, x, fast):
    try:
        return torch.autograd.gradcheck(fn, x.requires_grad_(), fast_mode=fast) and "passed"
    except RuntimeError as error:
        return "out of memory" if "allocate" in str(error) else "failed"


def torch_modes():
    resource.setrlimit(resource.RLIMIT_AS, (8 * 2**30, resource.RLIM_INFINITY))
    for dtype in DTYPES:  # only the fast mode: the slow one's Jacobian has 1e12 entries
        for label, factor in (("right", 1.0), ("one element 1% wrong", 1.01)):
            x = torch.randn(10**6, dtype=dtype)
            verdict = torchs(counted(factor, 123_456)[0], x, fast=True)
            print(f"torch's fast mode, {dtype}, {label}: {verdict}")
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)


class OnePercentOff(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 1.01 * grad


class Spoiled(nn.Module):
    def __init__(self, inner, detaches):
        super().__init__()
        self.inner, self.detaches = inner, detaches

    def forward(self, x):
        y = self.inner(x)
        return 0.99 * y + 0.01 * y.detach() if self.detaches else OnePercentOff.apply(y)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act = nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU()
        self.down = nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


def spoil(model, path, detaches):
    model.set_submodule(path, Spoiled(model.get_submodule(path), detaches))


def blamed(label, model, x, path):
    result, seconds = timed(model, x)
    named = [each.module for each in result.findings if each.kind == "wrong_gradient"]
    outcome = "named" if named == [path] else f"{result.verdict} {named}"
    print(f"{label}, {path or 'as it is'}: {outcome}, {seconds:.1f} s", flush=True)


def layers():
    for dtype in DTYPES:
        for seed, path in enumerate((None, "3.act", "48.norm")):
            torch.manual_seed(seed)
            model = nn.Sequential(*(Block() for _ in range(50))).to(dtype)
            if path:
                spoil(model, path, detaches=seed % 2 == 0)
            x = torch.randn(4, 16, dtype=dtype)
            blamed(f"{len(list(model.modules()))} modules, {dtype}", model, x, path)
            print(
                "  torch:", {f"fast_mode={fast}": torchs(model, x, fast) for fast in (True, False)}
            )


def resnet():
    from transformers import ResNetForImageClassification

    for path in ("resnet.encoder.stages.2.layers.3.layer.1.activation", None):
        torch.manual_seed(0)
        model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
        if path:
            spoil(model, path, detaches=False)
        blamed("ResNet-50, float32", model, torch.randn(1, 3, 64, 64), path)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    parts = {"needle": needle, "right": right, "torch": torch_modes, "layers": layers}
    if sys.argv[1:2] == ["memory"]:
        memory(int(sys.argv[2]))
    else:
        for name in sys.argv[1:] or [*parts, "resnet"]:
            {**parts, "resnet": resnet}[name]()
