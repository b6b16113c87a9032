"""A run of `measure="step"`: `optimizer.step()` alone, on noise of a real model's shapes."""

import gc
from dataclasses import replace

import torch

from gradviz.data.benchmark import Ending, Run
from gradviz.measure.benchmark import weighing
from gradviz.measure.benchmark.job import Runner
from gradviz.measure.optimizers import factories, room
from gradviz.measure.optimizers.crashes import blamed
from gradviz.measure.optimizers.driver import Driver, all_finite, find_needs
from gradviz.measure.optimizers.noise import Noise
from gradviz.measure.optimizers.pace import Pace

_CHUNK = 2**20
_WARMUP_SHARE = 0.2
_LARGE = 2**26
_GUARD_SECONDS = 0.25


class Stepping(Runner):
    @property
    def result(self) -> Run:
        times = tuple(self._step_ms)
        mean = sum(times) / len(times) if times else None
        return replace(self._known, step_ms=times, optimizer_ms=mean)

    def _run(self, pace: Pace) -> Ending:
        job, layers, device = self._job, self._job.problem.layers, self._job.problem.device
        factory = factories.at_rate(job.factory, None)
        size = weighing.size_of(layers)
        with blamed():
            needs = find_needs(
                factory, getattr(torch, layers[0].dtype), device, [e.shape for e in layers]
            )
            noise = Noise(_CHUNK, device, job.seed)
            parameters = weighing.normal_weights(layers, device)
        pace()
        start = pace.now()
        with blamed():
            memory, state = weighing.weigh(factory, parameters, needs)
        if size > _LARGE:
            gc.collect()  # an optimizer in a cycle would keep its state beside the next one's
        self._learn(memory=memory, state=state, needs=needs.words)
        driver = Driver(factory, parameters, needs)
        height = torch.ones((), device=device)

        def draw() -> None:
            for p, layer in zip(parameters, layers, strict=True):
                if p.grad is None or p.grad.is_sparse:
                    p.grad = torch.empty_like(p)
                for chunk in p.grad.view(-1).split(_CHUNK):
                    torch.mul(noise.view(chunk.shape), layer.gradient_scale, out=chunk)

        def step() -> float:
            with blamed():
                draw()
            return driver.step(lambda: height)

        total = job.warmup + job.problem.task.steps
        with pace.within(_WARMUP_SHARE * job.max_seconds):
            for done in range(job.warmup):
                if done:  # the first makes the state, and must not be a timed one
                    pace(done / total)
                step()
        ending: Ending = "timeout"
        checked = pace.now()
        with pace.within(start + job.max_seconds - pace.now()):
            for done in range(job.problem.task.steps):
                if done:
                    pace((job.warmup + done) / total)
                self._step_ms.append(1000 * step())
                if pace.now() > checked + _GUARD_SECONDS:
                    checked = pace.now()
                    if _is_filling(device, size):
                        return "memory"
            ending = "done"
        return ending if all_finite(parameters) else "diverged"


def _is_filling(device: torch.device, weights: int) -> bool:
    return room.free_bytes(device) < max(weights // 2, _LARGE)
