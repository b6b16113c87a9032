"""gradcheck and torch's, on the wrong backward passes and awkward right ones in tests/cases.

python benchmarks/gradcheck_cases.py [--seeds 3] [--tools gradviz fast slow] [--one-dtype]
"""

import argparse
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch import nn

import gradviz

sys.path.append(str(Path(__file__).parents[1] / "tests" / "cases"))

from backwards import PAIRS
from backwards_awkward import PASSING, UNDECIDED

CASES = [
    *(("wrong", name, partial(case, True)) for name, case in PAIRS.items()),
    *(("right", name, partial(case, False)) for name, case in PAIRS.items()),
    *(("right", name, case) for name, case in PASSING.items()),
    *(("right", name, case) for name, (_, case) in UNDECIDED.items()),
]
_LARGEST_FOR_TORCH = 3600  # elements: it builds a whole Jacobian, in fast mode too if it fails


def ours(fn, inputs, options, seed, one_dtype):
    if one_dtype:  # as a compiled kernel would, it refuses float64
        fn = _refusing_others(fn, inputs[0].dtype)
    result = gradviz.gradcheck(fn, inputs, seed=seed, progress=False, **options)
    return result.verdict, result.findings[0].message if result.findings else ""


def _refusing_others(fn, dtype):
    def kernel(*inputs):
        assert inputs[0].dtype == dtype
        return (fn.apply if isinstance(fn, type) else fn)(*inputs)

    return fn if isinstance(fn, nn.Module) else kernel


def torchs(fn, inputs, options, fast):
    if sum(x.numel() for x in inputs) > _LARGEST_FOR_TORCH:
        return "too large", ""
    inputs = [x.detach().requires_grad_(x.is_floating_point() or x.is_complex()) for x in inputs]
    check = torch.autograd.gradgradcheck if options.get("order") == 2 else torch.autograd.gradcheck
    try:
        check(fn.apply if isinstance(fn, type) else fn, inputs, fast_mode=fast)
    except Exception:
        return "failed", ""
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tools", nargs="+", default=["gradviz", "fast", "slow"])
    parser.add_argument("--one-dtype", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for tool in arguments.tools:
        for dtype in (torch.float32,) if arguments.one_dtype else (torch.float64, torch.float32):
            counts = {"wrong": Counter(), "right": Counter()}
            for seed in range(arguments.seeds):
                for label, name, case in CASES:
                    torch.manual_seed(seed)
                    fn, inputs, *more = case(dtype)
                    inputs, options = (
                        inputs if isinstance(inputs, tuple) else (inputs,),
                        dict(*more),
                    )
                    if tool == "gradviz":
                        verdict, why = ours(fn, inputs, options, seed, arguments.one_dtype)
                        expected = "failed" if label == "wrong" else "passed"
                        if verdict != ("inconclusive" if name in UNDECIDED else expected):
                            print(f"  {label} {name}, seed {seed}, {verdict}: {why}", flush=True)
                    else:
                        verdict, _ = torchs(fn, inputs, options, tool == "fast")
                    counts[label][verdict] += 1
            print(tool, dtype, {label: dict(each) for label, each in counts.items()}, flush=True)


if __name__ == "__main__":
    main()
