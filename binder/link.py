"""Print the Binder link, from the one place that holds the address: python binder/link.py"""

import sys
import tomllib
from pathlib import Path
from urllib.parse import quote

TOUR = "notebooks/1-tour.ipynb"


def link(project):
    address = project.get("urls", {}).get("Repository")
    if address is None:
        sys.exit("The address is not known yet. Set `Repository` in pyproject.toml's project.urls.")
    return f"https://mybinder.org/v2/git/{quote(address, safe='')}/HEAD?urlpath=lab/tree/{TOUR}"


if __name__ == "__main__":
    settings = (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
    print(link(tomllib.loads(settings)["project"]))
