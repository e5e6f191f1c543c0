"""Use the site, or the explorations in JupyterLab, in headless Chromium: python checks/browser.py {site,lab}

Needs `playwright` and `chromium` on the PATH; `site` needs a built site, and `lab` the `class` extra.
Screenshots go to build/screenshots.
"""

import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from playwright.sync_api import Page, expect, sync_playwright

from ecoc_lit.app.notebooks import copy_notebooks

ROOT = Path(__file__).resolve().parents[1]
SHOTS = ROOT / "build/screenshots"


@contextmanager
def serving(*arguments: str):
    """Run a Python module as a local server, with `{port}` filled in, and yield its address."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", *(argument.format(port=port) for argument in arguments)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def site(page: Page) -> None:
    docs = ROOT / "_docs"
    faults = []
    anchors = {}
    links = set()
    page.on("response", lambda reply: reply.ok or faults.append(f"{reply.status} for {reply.url}"))
    with serving("http.server", "{port}", "--bind=127.0.0.1", f"--directory={docs}") as address:
        for notebook in sorted(ROOT.glob("nbs/**/[!.]*.ipynb")):
            name = re.sub(
                r"(^|/)\d+_(?=[^/]*$)", r"\1", notebook.relative_to(ROOT / "nbs").with_suffix(".html").as_posix()
            )
            page.goto(f"{address}/{name}")
            anchors[f"/{name}"] = page.eval_on_selector_all("[id]", "all => all.map(each => each.id)")
            links |= {(name, url) for url in page.eval_on_selector_all("a[href]", "all => all.map(each => each.href)")}
            if page.locator("main span.math, main merror").count():
                faults.append(f"{name}: a formula was not rendered")
            if page.locator("main img").count() < notebook.read_text(encoding="utf-8").count('"image/png"'):
                faults.append(f"{name}: a figure is missing")
            page.screenshot(path=SHOTS / name.replace("/", "-").replace(".html", ".png"), full_page=True)
        for name, url in links:
            path = urlsplit(url).path.replace("//", "/")
            anchor = unquote(urlsplit(url).fragment)
            known = anchors.get("/index.html" if path == "/" else path)
            if url.startswith(address) and (known is None or anchor and anchor not in known):
                faults.append(f"{name}: dead link to {url}")
        page.locator("#quarto-search button").click()
        page.keyboard.type("bordered system")
        expect(page.locator(".aa-Panel")).to_contain_text("One row at a time")
    assert not faults, "\n".join(sorted(faults))
    print(f"{len(anchors)} pages, {len(links)} links and the search work")


def lab(page: Page) -> None:
    def start(notebook: str, says: str):
        page.goto(f"{address}/lab/workspaces/{notebook[0]}/tree/{notebook}?reset&token={token}")
        expect(page.locator(".jp-StatusBar-TextItem", has_text="Idle")).to_be_visible(timeout=90_000)
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        expect(outcome).to_contain_text(says, timeout=180_000)
        return picture.get_attribute("src")

    def changed(before: str, says: str, shot: str) -> None:
        expect(outcome).to_contain_text(says, timeout=20_000)
        expect(picture).not_to_have_attribute("src", before, timeout=20_000)
        page.screenshot(path=SHOTS / f"lab-{shot}.png")

    outcome = page.locator("div.widget-label")
    picture = page.locator("img.widget-image")
    token = secrets.token_hex()
    page.set_viewport_size({"width": 1400, "height": 3200})
    with tempfile.TemporaryDirectory() as book:
        copy_notebooks(book, student=True)
        options = [
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            "--port={port}",
            f"--IdentityProvider.token={token}",
        ]
        offline = ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
        with serving("jupyterlab", book, *options, *offline, f"--LabApp.workspaces_dir={book}") as address:
            before = start("1_ecoc/11_explore.ipynb", "3 flipped")
            page.get_by_role("button", name="6", exact=True).click()
            changed(before, "2 flipped: right", "bits")

            before = start("2_svm/25_explore.ipynb", "24 points")
            page.get_by_role("button", name="add a circle").click()
            changed(before, "25 points", "margin")
            page.get_by_role("button", name="forget the nearest").click()
            expect(outcome).to_contain_text("24 points")

            before = start("5_mute/13_explore.ipynb", "dog and fox")
            page.get_by_label("pair").select_option("owl and bee")
            expect(page.locator(".widget-readout")).to_have_text("0.00")
            page.locator(".widget-readout").fill("0.9")
            page.keyboard.press("Enter")
            changed(before, "owl and bee are 6 bits apart", "weights")
    print("The three explorations respond")


if __name__ == "__main__":
    if sys.argv[1:] not in (["site"], ["lab"]):
        sys.exit(__doc__)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1500, "height": 900})
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())  # both must work offline
        {"site": site, "lab": lab}[sys.argv[1]](page)
