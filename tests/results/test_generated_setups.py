"""Generated training is struck, recovered and trained on, and ends exactly as the plain cells do."""

import os
import shutil

import pytest

from ..support import setups, training
from ..support.kernel import FORGET_NAMES, Kernel, wait_until

pytestmark = pytest.mark.recovery

COUNT = int(os.environ.get("XEUS_DISTRIBUTED_SETUPS", 25))


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as kernel:
        yield kernel


def begin(kernel, setup):
    kernel.ok(f"{FORGET_NAMES}\n{setups.PRELUDE}\ntorch.manual_seed(0)")
    if setup.made_in == "notebook":
        kernel.ok(setup.making)


def strike(kernel, setup):
    (kernel.folder / "strike").write_text(f"{setup.strike} {setup.step}")
    autosave = "autosave=0.001" if setup.strike == "kill_all" else ""
    cell = kernel.start(f"%%distributed nprocs=2 init=gloo {autosave}\n{setup.cell()}")
    if setup.strike == "kill_all":
        training.wait_for_an_autosave(kernel)
        training.strike(kernel, "kill all")
        kernel.restart()
    else:
        if setup.strike == "stop":
            cell.until_shown("ready", 2)
            kernel.interrupt()
        assert "%distributed recover" in cell.finish().text, cell.text
    (kernel.folder / "strike").unlink()


@pytest.mark.parametrize("seed", range(COUNT))
def test_recovered_training_ends_as_the_plain_cells_do(kernel, seed):
    setup = setups.generate(seed)
    shutil.rmtree(kernel.state / "xeus-distributed", ignore_errors=True)
    begin(kernel, setup._replace(made_in="notebook"))
    kernel.ok(setup.training)
    expected = kernel.value(setup.result)
    begin(kernel, setup)
    strike(kernel, setup)
    if setup.strike == "kill_all" or seed % 2:
        begin(kernel, setup)
    said = kernel.ok("%distributed recover").text
    assert kernel.value("done") >= (1 if setup.strike == "kill_all" else setup.step), said
    if seed % 3:
        kernel.ok(setup.training)
        found = kernel.value(setup.result)
    else:
        kernel.ok(f"%%distributed nprocs=1 pull=found\n{setup.training}found = {setup.result}")
        found = kernel.value("found")
    assert found == expected, f"{setup.cell()}\n{said}"
    wait_until(lambda: not training.processes_left(kernel))
