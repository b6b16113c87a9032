"""Whether the harness times truly: python benchmarks/harness.py [part ...]

The parts are steps, overhead, memory, targets and executors. Each ratio is the median of paired
turns in one process, on one thread.
"""

import math
import multiprocessing
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from torch import nn
from torch.utils.benchmark import Timer

import gradviz
from gradviz import workloads
from gradviz.workloads.shapes import SHAPES

TURNS = 9
OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=1e-3),
    "Adam": partial(torch.optim.Adam),
    "fused Adam": partial(torch.optim.Adam, fused=True),
}
PEAK = """
import re, torch, gradviz
status = lambda key: int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
torch.set_num_threads(1)
run = lambda width: gradviz.benchmark(
    torch.optim.Adam, {!r}, measure="step", steps=2, warmup=2, width=width, progress=False)
run(0.01)
before = status("VmRSS")
ours = run(1).summary.memory_mb.item()
print(ours, (status("VmHWM") - before) / 1024)
"""


def ratio(ours, theirs):
    ratios = []
    for turn in range(TURNS):
        times = {way: way() for way in ((ours, theirs) if turn % 2 else (theirs, ours))}
        ratios.append(times[ours] / times[theirs])
    return statistics.median(ratios)


def torchs_ms(factory, layers, steps):
    parameters = [nn.Parameter(torch.randn(shape)) for shape, _ in layers]
    for p, (_, scale) in zip(parameters, layers, strict=True):
        p.grad = scale * torch.randn_like(p)
    return 1000 * Timer("o.step()", globals={"o": factory(parameters)}).timeit(steps).mean


def steps():
    print("mean step time, as a ratio to torch.utils.benchmark's")
    for workload, width, count in (("resnet", 1, 20), ("lstm", 1, 4), ("resnet", 0.1, 200)):
        layers = [(each.scaled(width).shape, each.gradient_scale) for each in SHAPES[workload]]
        options = {"measure": "step", "steps": count, "warmup": 3, "width": width}
        for name, factory in OPTIMIZERS.items():
            run = partial(gradviz.benchmark, factory, workload, progress=False, **options)
            found = ratio(
                lambda run=run: run().summary.mean_step_ms.item(),
                partial(torchs_ms, factory, layers, count),
            )
            print(f"  {workload} at width {width}, {name}: {found:.2f}", flush=True)
    for name, factory in OPTIMIZERS.items():
        run = partial(gradviz.stress, factory, steps=100, max_seconds=1, progress=False)
        found = ratio(
            lambda run=run: run().summary.mean_step_ms.item(),
            partial(torchs_ms, factory, [((100, 100), 1)] * 10, 100),
        )
        print(f"  stress, {name}: {found:.2f}", flush=True)


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def bare_loop(workload, count):
    torch.manual_seed(1)
    model = workload.model()
    optimizer = torch.optim.Adam(model.parameters())
    for _, batch in zip(range(count), workload.batches(1), strict=False):
        optimizer.zero_grad()
        workload.loss(model, batch).backward()
        optimizer.step()


def overhead():
    print("the whole call, as a ratio to a bare training loop; neither evaluates")
    x, y = torch.randn(32, 16), torch.randn(32, 1)
    tiny = gradviz.Workload(
        "16-32-1 MLP",
        lambda: nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)),
        lambda seed: [(x, y)] * 1000,
        lambda model, batch: nn.functional.mse_loss(model(batch[0]), batch[1]),
    )
    own = [workloads.recipe(name).workload for name in ("resnet", "lstm")]
    for each, count in [(tiny, 1000), *((workload, 300) for workload in own)]:
        workload = gradviz.Workload(each.name, each.model, each.batches, each.loss)
        run = partial(gradviz.benchmark, OPTIMIZERS["Adam"], workload, steps=count, seeds=1)
        found = ratio(
            partial(seconds, partial(run, progress=lambda event: None)),
            partial(seconds, partial(bare_loop, workload, count)),
        )
        print(f"  {each.name}: {found:.2f}", flush=True)


def memory():
    print("Adam's memory_mb, and the rise in a fresh process's peak resident size (Linux)")
    for name, layers in SHAPES.items():
        printed = subprocess.check_output([sys.executable, "-c", PEAK.format(name)], text=True)
        ours, resident = map(float, printed.split())
        weights = sum(math.prod(each.shape) for each in layers)
        print(f"  {name}, {weights:,} weights: {ours:,.0f} and {resident:,.0f} MiB", flush=True)


def targets():
    start = time.perf_counter()
    result = gradviz.benchmark(torch.optim.Adam)
    columns = ["lr", "reached", "steps_to_target", "min_steps_to_target", "max_steps_to_target"]
    print(result.summary[columns].to_string(), f"\n{time.perf_counter() - start:.0f} s")


def executors():
    from distributed import Client

    def curves(executor):
        optimizers = {"SGD": torch.optim.SGD, "Adam": lambda p, lr: torch.optim.Adam(p, lr=lr)}
        result = gradviz.benchmark(
            optimizers, lrs=[0.01, 0.1], steps=10, executor=executor, progress=False
        )
        return result.history.drop(columns=["seconds", "step_ms"])

    serial = curves(None)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        print(f"a process pool gives the same {len(serial)} rows:", curves(pool).equals(serial))
    with Client(n_workers=2, host="127.0.0.1", dashboard_address=None) as client:
        print("two Dask workers give the same:", curves(client.get_executor()).equals(serial))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in (steps, overhead, memory, targets, executors):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
