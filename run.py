"""Set up an environment in .venv with nothing but Python, then use it.

python run.py lab     open the notebooks in JupyterLab
python run.py test    run the tests; further arguments go to pytest
python run.py setup   only install, with the benchmarks' extra
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"
COMMANDS = {
    "lab": ("lab", ["jupyterlab", "--LabApp.default_url=/lab/tree/notebooks/1-tour.ipynb"]),
    "test": ("test", ["pytest", "--numprocesses=2"]),
    "setup": ("test,bench", None),
}


def install(extras: str) -> None:
    recipe = (ROOT / "pyproject.toml").read_bytes() + f"{TORCH} {extras} {ROOT}".encode()
    done = ENVIRONMENT / f"installed-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if done.exists():
        return
    print(f"Installing into {ENVIRONMENT}. The first time takes a few minutes.", flush=True)
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    pip = [PYTHON, "-m", "pip", "install", "--quiet", TORCH, "--editable", f".[{extras}]"]
    if subprocess.call(pip, cwd=ROOT):
        sys.exit("pip could not install the environment. Its own message is above.")
    done.touch()


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    extras, module = COMMANDS[sys.argv[1]]
    install(extras)
    if module is None:
        return 0
    command = [str(PYTHON), "-m", *module, *sys.argv[2:]]
    if sys.argv[1] == "lab" and hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")
    os.chdir(ROOT)
    os.environ["PATH"] = f"{PYTHON.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    if os.name != "nt":
        os.execv(PYTHON, command)  # so that Ctrl-C and signals go straight to it
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main())
