"""Optional packages, and the command that adds a missing one."""

import importlib
from types import ModuleType


def require(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name}, which is not installed. In your clone of gradviz, "
            f'run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
