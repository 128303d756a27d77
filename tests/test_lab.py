"""JupyterLab in a real browser. Set SCREENSHOTS to a folder to keep pictures of it."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from .support.server import server

BARS = """%%distributed nprocs=2
import time
from tqdm.auto import tqdm
print(f"training on shard {rank} of {world_size}")
for step in tqdm(range(600), desc="epoch 1"):
    time.sleep(0.05 * (rank + 1))"""
MANY = "%%distributed nprocs=64\nimport time\nif rank % 5:\n    print(f'step {rank}', end='')\n    time.sleep(600)"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    offline = [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    command = [
        "jupyter",
        "lab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--IdentityProvider.token=test",
        "--expose-app-in-browser",
        *offline,
    ]
    with server(folder, lambda port: [*command, f"--port={port}"]) as (port, _), sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--no-sandbox", loopback_only]
        )
        page = browser.new_page(viewport={"width": 1100, "height": 900})
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        page.goto(f"http://127.0.0.1:{port}/lab?token=test")
        page.locator('.jp-LauncherCard[data-category="Notebook"]', has_text="Python 3 (Distributed)").click()
        expect(page.get_by_text("Python 3 (Distributed) | Idle")).to_be_visible()
        command_in(page, "application:toggle-left-area")
        # The question about Jupyter's news would cover part of a picture.
        page.add_style_tag(content=".Toastify { display: none }")
        yield page
        browser.close()


def command_in(page, name, **arguments):
    page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args) }", [name, arguments])


def run(page, code):
    cells = page.locator(".jp-CodeCell")
    cell = cells.nth(cells.count() - 1)
    cell.locator(".cm-content").fill(code)
    page.keyboard.press("Shift+Enter")
    return cell


def stop(page):
    page.locator('[data-command="notebook:interrupt-kernel"]').click()


def picture(cell, name):
    if folder := os.environ.get("SCREENSHOTS"):
        cell.screenshot(path=Path(folder, f"{name}.png"))


def test_both_bars_advance_and_stop_leaves_the_kernel_usable(page):
    run(page, "kept = 6")
    cell = run(page, BARS)
    for steps in (r"[1-9]", r"[4-9]\d"):
        for rank in (0, 1):
            expect(cell).to_contain_text(re.compile(rf"\[rank {rank}\] epoch 1: +\d+%\|[^|]*\| \d*{steps}/600"))
    expect(cell).to_contain_text("2 ranks: 2 running")
    picture(cell, "running")
    stop(page)
    expect(cell).to_contain_text("KeyboardInterrupt: the cell was interrupted")
    expect(cell).to_contain_text("ranks 0-1: line 6")
    picture(cell, "interrupted")
    expect(run(page, "%%distributed nprocs=2\nkept * 7")).to_contain_text("[ranks 0-1] 42")


def test_the_panel_of_64_ranks_fits_on_the_screen_in_the_dark_theme(page):
    command_in(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    cell = run(page, MANY)
    expect(cell).to_contain_text("64 ranks: 13 done, 51 running")
    assert cell.locator(".jp-RenderedHTMLCommon").bounding_box()["height"] < 400
    picture(cell, "dark")
    stop(page)
    expect(cell).to_contain_text("KeyboardInterrupt")
