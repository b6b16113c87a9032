"""Run the notebooks, and store outputs that GitHub shows: python notebooks/refresh.py [FILE…]

GitHub runs no widgets and drops a card's pictures, so each card is stored as one PNG.
"""

import base64
import io
import re
import shutil
import sys
from pathlib import Path

import nbclient
import nbformat
from PIL import Image
from playwright.sync_api import sync_playwright

PAGE = """<body style="margin: 0; width: 860px; font: 14px system-ui, sans-serif">
<style>code { background: #eee; padding: 0 3px }</style><main>%s</main>"""


def small(png):
    buffer = io.BytesIO()
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(buffer, "png")
    return base64.b64encode(buffer.getvalue()).decode()


def flattened(outputs, page):
    for output in outputs:
        data = output.get("data", {})
        if "gradviz-card" in data.get("text/html", ""):
            page.set_content(PAGE % data["text/html"])
            picture = small(page.locator("main").screenshot())
            output.data = {"image/png": picture, "text/plain": data["text/plain"]}
        if "text" in output:
            # What is left of a progress bar has no end of line.
            output.text = re.sub(r"[^\n]*\r|[^\n]*\Z", "", output.text)
        if output.get("text") != "" and "application/vnd.jupyter.widget-view+json" not in data:
            yield output


def refresh(path):
    notebook = nbformat.read(path, 4)
    nbclient.NotebookClient(notebook, store_widget_state=False, record_timing=False).execute()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = list(flattened(cell.outputs, page))
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)
    print(f"{path.name}: {path.stat().st_size // 1024} kB")


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        refresh(Path(name))
