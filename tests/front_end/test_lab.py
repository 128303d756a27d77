"""JupyterLab in a real browser. Set SCREENSHOTS to a folder to keep pictures of it."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from ..support.jobs import WAIT_FOR, terminal
from ..support.server import server

SHOW_LAST_CELL = """async () => {
    const notebook = window.jupyterapp.shell.currentWidget.content
    await notebook.scrollToItem(notebook.activeCellIndex = notebook.widgets.length - 1)
    return notebook.activeCellIndex
}"""
BARS = """%%distributed nprocs=2
import time
from tqdm.auto import tqdm
print(f"training on shard {rank} of {world_size}")
for step in tqdm(range(600), desc="epoch 1"):
    time.sleep(0.05 * (rank + 1))"""
MODEL = """import torch
torch.manual_seed(0)
inputs = torch.randn(64, 4)
targets = inputs @ torch.arange(4.0)
class Net(torch.nn.Linear):
    def error(self):
        return (self(inputs)[:, 0] - targets).square().mean().item()
model = Net(4, 1)"""
# It learns nothing until its learning rate is changed, and ends only once the file is there.
TRAINING = """%%distributed nprocs=2 init=gloo background=train pull=model
import itertools, os, time
wrapped = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for step in itertools.count():
    optimizer.zero_grad()
    (wrapped(inputs[rank::2])[:, 0] - targets[rank::2]).square().mean().backward()
    optimizer.step()
    if step % 50 == 0 and rank == 0:
        print(f"step {step}: lr {optimizer.param_groups[0]['lr']}, error {model.error():.3f}")
    is_over = torch.tensor(int(os.path.exists("enough") and model.error() < 1e-6))
    torch.distributed.broadcast(is_over, 0)
    if is_over:
        break
    time.sleep(0.01)"""
LIVE = """%%distributed nprocs=2 view=tabs
import itertools, time, ipywidgets, xeus_distributed
print(f"hello from {rank}!")
slider = ipywidgets.IntSlider()
if rank == 1:
    display(slider)
    for step in itertools.takewhile(lambda _: slider.value == 0, itertools.count()):
        xeus_distributed.report(step, loss=1 / (1 + step))
        time.sleep(0.05)
    print("the slider is at", slider.value)"""
# JupyterLab turns to each rank as it stops, so the test decides when the second one does.
STOPPING = f"""%%distributed nprocs=2{WAIT_FOR}
if rank == 1:
    wait_for("second")
own = 1230 + rank
print('passed', own)"""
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
        page = browser.new_page(viewport={"width": 1366, "height": 900})
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        page.goto(f"http://127.0.0.1:{port}/lab?token=test")
        page.locator('.jp-LauncherCard[data-category="Notebook"]', has_text="Python 3 (Distributed)").click()
        expect(page.get_by_text("Python 3 (Distributed) | Idle")).to_be_visible()
        command_in(page, "application:toggle-left-area")
        # The question about Jupyter's news would cover part of a picture.
        page.add_style_tag(content=".Toastify { display: none }")
        page.folder = folder
        yield page
        terminal(folder / ".XDG_STATE_HOME", "stop", "train")
        browser.close()


def command_in(page, name, **arguments):
    page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args) }", [name, arguments])


def last_cell(page):
    # JupyterLab keeps only the cells near the screen in the page.
    last = page.evaluate(SHOW_LAST_CELL)
    return page.locator(f'.jp-CodeCell[data-windowed-list-index="{last}"]')


def run(page, code):
    cell = last_cell(page)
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


@pytest.mark.slow
def test_training_in_the_background_survives_a_restart_and_a_reload(page):
    run(page, MODEL)
    job = run(page, TRAINING)
    expect(job).to_contain_text("Background job 'train'")
    other = run(page, "%%distributed nprocs=1\nprint(6 * 7)")
    expect(other).to_contain_text("[rank 0] 42")
    steps = max(map(int, re.findall(r"step (\d+):", job.inner_text())), default=0) + 100
    expect(job).to_contain_text(f"step {steps}: lr 0,")
    change = run(page, "%%distributed into=train\noptimizer.param_groups[0]['lr'] = 0.1\n'changed'")
    expect(change).to_contain_text("[ranks 0-1] 'changed'")
    expect(job).to_contain_text("lr 0.1, error 0.000")
    for cell in (other, change):
        expect(cell).not_to_contain_text("error")
    picture(job, "background")

    page.evaluate("() => window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.evaluate("() => window.jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    expect(page.get_by_text("Python 3 (Distributed) | Idle")).to_be_visible()
    page.add_style_tag(content=".Toastify { display: none }")
    expect(run(page, "model")).to_contain_text("NameError")
    attached = run(page, "%distributed attach train")
    expect(attached).to_contain_text("[rank 0] step 0: lr 0,")
    expect(attached).to_contain_text("2 ranks: 2 running")
    (page.folder / "enough").touch()
    expect(attached).to_contain_text("2 ranks: 2 done")
    picture(attached, "attached")
    expect(run(page, "model.error() < 1e-6, [round(one) for one in model.weight[0].tolist()]")).to_contain_text(
        "(True, [0, 1, 2, 3])"
    )


def test_a_curve_grows_tabs_switch_and_a_slider_reaches_a_running_rank(page):
    cell = run(page, LIVE)
    curve = cell.locator("img").first
    first = curve.get_attribute("src")
    expect(curve).not_to_have_attribute("src", first)
    zero, one = (cell.get_by_text(re.compile(f"hello from {rank}!")) for rank in (0, 1))
    expect(zero).to_be_visible()
    expect(one).to_be_hidden()
    cell.locator("label", has_text="rank 1").dispatch_event("click")
    # The choice has to outlast the next redraw.
    expect(curve).not_to_have_attribute("src", curve.get_attribute("src"))
    expect(one).to_be_visible()
    expect(zero).to_be_hidden()
    picture(cell, "tabs")
    cell.locator(".noUi-handle").press("ArrowRight")
    expect(cell).to_contain_text("the slider is at 1")


def test_a_gutter_breakpoint_stops_both_ranks(page):
    page.locator(".jp-DebuggerBugButton").click()
    expect(page.locator(".jp-DebuggerBugButton[aria-pressed=true]")).to_be_visible()
    expect(page.locator(".jp-DebuggerKernelSource-source").first).to_be_attached()
    cell = last_cell(page)
    cell.locator(".cm-content").fill(STOPPING)
    line = cell.locator(".cm-line").last.bounding_box()
    gutter = cell.locator(".cm-breakpoint-gutter").first.bounding_box()
    page.mouse.click(gutter["x"] + gutter["width"] / 2, line["y"] + line["height"] / 2)
    expect(page.locator(".jp-DebuggerBreakpoint")).to_have_count(1)
    cell.locator(".cm-content").press("Shift+Enter")

    def expect_stop_of(rank):
        expect(page.locator(".jp-DebuggerCallstack-body")).to_contain_text(f"[rank {rank}]")
        expect(page.locator(".jp-DebuggerVariables-body").first).to_contain_text(f"123{rank}")
        expect(cell).not_to_contain_text(f"passed 123{rank}")

    expect_stop_of(0)
    picture(page, "breakpoint")
    (page.folder / "second").touch()
    for rank in (1, 0):
        expect_stop_of(rank)
        command_in(page, "debugger:continue")
        expect(cell).to_contain_text(f"passed 123{rank}")
    page.locator(".jp-DebuggerBugButton").click()


@pytest.mark.slow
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


SPLIT_ABOVE = """import torch, torch.nn.functional as F, torchvision
from xeus_distributed import report
torch.manual_seed(0)
labels = torch.randint(4, (640,))
rows = torch.utils.data.TensorDataset(torch.randn(640, 3, 32, 32) + labels.view(-1, 1, 1, 1) / 8, labels)
loader, model = torch.utils.data.DataLoader(rows, 64, shuffle=True), torchvision.models.resnet18(num_classes=4)
optimizer = torch.optim.SGD(model.parameters(), 0.003)"""
SPLIT = """%%distributed split=on nprocs=2
for epoch in range(3):
    for images, labels in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        report(loss=loss)"""


@pytest.mark.slow
@pytest.mark.parametrize("theme", ["Light", "Dark"])
def test_a_split_cell_the_advice_and_the_runs_in_both_themes(page, theme):
    command_in(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
    expect(page.locator(f'body[data-jp-theme-name="JupyterLab {theme}"]')).to_be_attached()
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    run(page, SPLIT_ABOVE)
    cell = run(page, SPLIT)
    expect(cell).to_contain_text("shared `model` over 2 processes")
    picture(cell, f"split-{theme}")
    cell = run(page, "%%distributed nprocs=2 pull=model\nimport numpy\nmodel.train(), numpy.mean([])\ntypo")
    expect(cell.locator("code", has_text="%distributed recover")).to_be_visible()
    expect(cell.locator("summary")).to_contain_text("from libraries")
    picture(cell, f"advice-{theme}")
    for command in ("runs", "show last"):
        cell = run(page, f"%distributed {command}")
        expect(cell.locator("table")).to_contain_text("failed")
        picture(cell, f"{command.split()[0]}-{theme}")
