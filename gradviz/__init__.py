"""Why doesn't my model learn? Start with `gradviz.trace(loss)`."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from gradviz import panels
    from gradviz.api.benchmark_result import Benchmark
    from gradviz.api.benchmarking import benchmark
    from gradviz.api.gradcheck_result import GradCheck
    from gradviz.api.gradchecking import gradcheck, numerical_gradient
    from gradviz.api.loading import load
    from gradviz.api.result import GradientError
    from gradviz.api.stress_result import Stress
    from gradviz.api.stressing import stress
    from gradviz.api.trace_result import Trace
    from gradviz.api.tracing import record, trace
    from gradviz.api.watch_result import Watch
    from gradviz.api.watching import watch
    from gradviz.data.finding import Finding
    from gradviz.data.workload import Workload
    from gradviz.panels._dashboard import dashboard

__all__ = [
    "Benchmark",
    "Finding",
    "GradCheck",
    "GradientError",
    "Stress",
    "Trace",
    "Watch",
    "Workload",
    "benchmark",
    "dashboard",
    "gradcheck",
    "load",
    "numerical_gradient",
    "panels",
    "record",
    "stress",
    "trace",
    "watch",
]

# Imported on first use, so that `import gradviz` costs nothing and reading a result needs no torch.
_HOMES = {
    "Benchmark": "api.benchmark_result",
    "Finding": "data.finding",
    "GradCheck": "api.gradcheck_result",
    "GradientError": "api.result",
    "Stress": "api.stress_result",
    "Trace": "api.trace_result",
    "Watch": "api.watch_result",
    "Workload": "data.workload",
    "benchmark": "api.benchmarking",
    "dashboard": "panels._dashboard",
    "gradcheck": "api.gradchecking",
    "load": "api.loading",
    "numerical_gradient": "api.gradchecking",
    "record": "api.tracing",
    "stress": "api.stressing",
    "trace": "api.tracing",
    "watch": "api.watching",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("panels", "integrations"):
            return _importlib.import_module(f"gradviz.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'gradviz' has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(f"gradviz.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return list(__all__)


def load_ipython_extension(shell: object) -> None:
    """Called by `%load_ext gradviz`."""
    from gradviz.integrations.magic import register

    register(shell)
