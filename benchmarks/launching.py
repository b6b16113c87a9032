"""A job through its panel over the plain call, and the import: python benchmarks/launching.py"""

import subprocess
import sys
import time
from statistics import median

import torch
from torch import nn
from torch.optim import SGD, Adam

import gradviz

IMPORTS = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import gradviz
print(f"import gradviz adds {(time.perf_counter() - middle) / (middle - start):.2%} to torch")
"""


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(verb, *arguments, **options):
    panel, frames = getattr(gradviz.panels, verb)(*arguments, **options), []
    panel._image.observe(lambda _: frames.append(time.perf_counter()), "value")

    def through_the_panel():
        frames.clear()
        panel.start()
        panel.wait()

    def plainly():
        getattr(gradviz, verb)(*arguments, **options, progress=False)

    through_the_panel(), plainly()  # the worker starts, and both finish their imports
    turns = [(timed(through_the_panel), timed(plainly)) for _ in range(3)]
    pauses = [later - earlier for earlier, later in zip(frames, frames[1:], strict=False)]
    print(
        f"{verb}: {median(a / b for a, b in turns):.2f}x of {median(b for _, b in turns):.1f} s, "
        f"a new picture each {median(pauses):.2f} s"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = [part for _ in range(12) for part in (nn.Linear(256, 256), nn.GELU())]
    compare("gradcheck", nn.Sequential(*layers), torch.randn(128, 256))
    compare("stress", [SGD, Adam])
    compare("benchmark", [SGD, Adam], "lstm", lrs=[0.03], seeds=2)
    subprocess.run([sys.executable, "-c", IMPORTS], check=True)
