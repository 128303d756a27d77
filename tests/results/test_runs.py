"""Kept runs: `runs`, `show`, `recover run=`, `store=`, damage and the budget."""

import re
import shutil

import pytest

from ..support import training
from ..support.jobs import MEET, terminal
from ..support.kernel import Kernel, wait_until
from ..support.small_disk import SmallDisk

D = "%%distributed nprocs=2"
CURVE = (
    "import xeus_distributed\nfor step in range(5):\n    xeus_distributed.report(step, loss=lr * step)\nprint('line')"
)


def names_of_runs(kernel):
    return kernel.value("[one.name for one in __import__('xeus_distributed').runs()]")


def test_a_quick_cell_writes_nothing_and_one_with_numbers_is_kept(own_kernel):
    kernel = own_kernel
    kernel.ok(f"{D} pull=x\nx = 1\nprint(x)")
    kernel.fails(f"{D}\n1 / 0", "RankError")
    assert not kernel.state.exists() and "No runs are kept" in kernel.ok("%distributed runs").saved_text
    kernel.ok("lr, token, tag = 0.5, 'made-up-secret', '<b>'")
    kernel.ok(f"{D} env=A={{token}}\n{CURVE}\ntoken, tag;")
    kernel.ok("lr = 0.25")
    kernel.ok(f"{D} background=j grace=3\n{CURVE}\npass")
    kernel.ok("%distributed attach j")
    kernel.restart()
    _, first = names_of_runs(kernel)
    listing = kernel.ok("%distributed runs").saved_text
    assert [row.split()[0] for row in listing.splitlines()] == ["NAME", "j", first, "Together:"]
    assert "loss=1" in listing and "loss=2" in listing and "for step in range(5)" in listing
    assert terminal(kernel.state, "runs").stdout == listing and first not in kernel.ok("%distributed jobs").out
    kernel.ok("import xeus_distributed\nrun = xeus_distributed.runs()[1]")
    assert kernel.value("run.state, run.options['nprocs'], run.inputs['lr'], [one.state for one in run.ranks]") == (
        "done", "2", "0.5", ["done", "done"],
    )  # fmt: skip
    assert kernel.value("[one['loss'] for one in run.metrics if one['rank']]") == [0, 0.5, 1, 1.5, 2]
    assert kernel.value("(run.log_dir / 'rank-1.stdout').read_text(), 'range(5)' in run.cell") == ("line\n", True)
    (shown,) = kernel.ok(f"%distributed show {first} j").saved
    marked = [line.split()[1:] for line in shown["text/plain"].splitlines() if line.startswith("*")]
    assert ["lr", "0.5", "0.25"] in marked and ["nprocs=", "2", "2"] not in marked
    assert "+pass" in shown["text/plain"] and "in 2 runs" in shown["text/plain"]
    assert "<img" in shown["text/html"] and "&#x27;&lt;b&gt;&#x27;" in shown["text/html"]
    assert not any(b"made-up-secret" in path.read_bytes() for path in kernel.state.rglob("*") if path.is_file())
    kernel.ok(f"%distributed forget {first}")
    assert names_of_runs(kernel) == ["j"]


def test_finished_runs_do_not_bury_a_failed_one_and_can_be_forgotten(own_kernel):
    kernel = own_kernel
    kernel.fails("%distributed show last", "UsageError", "no runs are kept")
    kernel.fails(f"{D} pull=x\nx = '<i>'\n1 / 0", "RankError")
    (failed,) = names_of_runs(kernel)
    shown = kernel.ok("%distributed show last").saved_text
    assert re.search(r"error +rank.*ZeroDivisionError", shown) and re.search(r"saves +x", shown) and "took" in shown
    kernel.ok("lr = 1")
    for _ in range(3):
        kernel.ok(f"{D}\n{CURVE}")
    (table,) = kernel.ok("%distributed runs 1").saved
    assert [row.split()[0] for row in table["text/plain"].splitlines()[1:]] == [names_of_runs(kernel)[0], failed, "2"]
    assert table["text/html"].count("<tr") == 3 and "&lt;i&gt;" in table["text/html"]
    kernel.fails("%distributed runs all", "UsageError", "takes the number of runs")
    assert "Forgot 3 of 4" in kernel.ok("%distributed forget --done").out and names_of_runs(kernel) == [failed]
    assert "Forgot 0 of 1" in terminal(kernel.state, "forget", "--done").stdout


@pytest.mark.parametrize("start", [f"{D}\ntrain(0.5)", "%%distributed split=on\ntrain(0.5)", "on_ranks(0.5)"])
def test_show_has_the_fields_of_configurations_and_a_calls_arguments(xkernel, start):
    xkernel.ok("""
        import dataclasses, os, transformers, xeus_distributed
        class CFG:
            epochs, name, login = 3, "resnet", os.urandom(6).hex()
        @dataclasses.dataclass
        class Sizes:
            width: int = 8
            make: type = list
        sizes, arguments = Sizes(), transformers.TrainingArguments("out", learning_rate=0.125, eval_strategy="steps")
        def train(rate, decay=0.1):
            xeus_distributed.report(loss=CFG.epochs + sizes.width + arguments.learning_rate)
        on_ranks = xeus_distributed.distributed(nprocs=1)(train)
    """)
    xkernel.ok(start)
    shown = dict(
        line.split()[:2]
        for line in xkernel.ok("%distributed show last").saved_text.splitlines()[1:]
        if len(line.split()) > 1
    )
    assert shown.items() >= {
        ("CFG.epochs", "3"), ("CFG.name", "'resnet'"), ("sizes.width", "8"), ("arguments.learning_rate", "0.125"),
        ("arguments.eval_strategy", "'steps'"),
    }  # fmt: skip
    assert "arguments.adam_beta1" not in shown and xkernel.value("CFG.login") not in shown["CFG.login"]
    assert start.startswith("%%") or (shown["train(rate)"], shown["train(decay)"]) == ("0.5", "0.1")


def test_show_passes_over_no_setting_and_gives_none_that_the_cell_replaces(xkernel):
    xkernel.ok("""
        import numpy, torch, xeus_distributed
        class CFG:
            rate, decay, layer, precision, folds = numpy.float32(0.5), 1, torch.nn.ReLU, torch.half, [0] * 99
            class optimizer:
                momentum = 0.9
        cfg = CFG()
        cfg.rate = 0.25
    """)
    xkernel.ok("%%distributed split=on\nCFG.decay = 2\nxeus_distributed.report(loss=cfg.rate)")
    rows = [line.split() for line in xkernel.ok("%distributed show last").saved_text.splitlines()]
    assert ["cfg.rate", "0.25"] in rows and ["cfg.layer", "ReLU"] in rows
    assert dict(row for row in rows if len(row) == 2 and row[0].startswith("CFG.")) == {
        "CFG.rate": "0.5", "CFG.layer": "ReLU", "CFG.precision": "torch.float16", "CFG.folds": "<list>",
        "CFG.optimizer.momentum": "0.9",
    }  # fmt: skip


def test_results_count_as_done_only_in_the_kernel_that_has_them(own_kernel):
    kernel, cell = own_kernel, f"{D} pull=x\nlr = x = 1\n{CURVE}"
    kernel.ok(cell)
    kernel.restart()
    kernel.ok(cell)
    assert "Forgot 1 of 2" in kernel.ok("%distributed forget --done").out
    kernel.ok("del x\n%distributed recover\nassert x == 1")


def test_a_pruned_call_hides_no_failed_one_and_a_failed_sweep_says_where_its_results_are(own_kernel):
    kernel = own_kernel
    kernel.ok("""
        import optuna, torch, xeus_distributed
        @xeus_distributed.distributed(nprocs=1)
        def objective(trial):
            weights = torch.full([1], float(trial.number), requires_grad=True)
            weights.sum().backward()
            torch.optim.SGD([weights], 0.5).step()
            raise optuna.TrialPruned if trial.number else ValueError
        optuna.create_study().optimize(objective, 2, catch=[Exception])
    """)
    assert re.findall("pruned|failed", kernel.ok("%distributed runs").saved_text) == ["pruned", "failed"]
    kernel.ok("%distributed recover\nassert weights.item() == -0.5")
    call = "def invert(number): return 1 / number\nxeus_distributed.distributed(nprocs=1, each=[2, 0])(invert)()"
    assert "`invert_returned`" in kernel.fails(call, "RankError").err and kernel.value("invert_returned[0]") == 0.5


def test_store_limit_replaces_the_budget_and_spares_what_was_asked_for(own_kernel):
    kernel = own_kernel
    kernel.fails(f"{D} store_limit=5\npass", "UsageError", "with its unit")
    kernel.ok("%distributed config store_limit=4MB")
    cell = "%%distributed nprocs=1 pull=x\nimport os, xeus_distributed\nxeus_distributed.report(loss=1.0)\n"
    kernel.fails(f"{cell}x = os.urandom(5_000_000)\n1 / 0", "RankError")
    (asked_for,) = names_of_runs(kernel)
    made = []
    for _ in range(4):
        kernel.ok(f"{cell}x = os.urandom(1_500_000)")
        made.append(names_of_runs(kernel)[0])
    assert names_of_runs(kernel) == [made[3], made[2], asked_for]


def test_advice_has_a_block_below_the_error(kernel):
    cell = kernel.fails(f"{D} pull=x\nx = 1\n1 / 0", "RankError")
    (block,) = cell.advice
    assert "<code>%distributed recover</code>" in block["text/html"] and "recover" not in str(cell.of_type("error"))
    assert [one["msg_type"] for one in cell.messages if one["msg_type"] != "status"][-2:] == ["error", "display_data"]
    assert kernel.ok("%distributed recover").advice == []


def test_recover_takes_this_folders_latest_run_and_loses_no_older_one(own_kernel):
    kernel = own_kernel
    for value in ("old", "new"):
        kernel.fails(f"{D} pull=x gather=r\nx, r = '{value}', rank{MEET}1 / 0", "RankError")
    kernel.restart()
    kernel.ok("%distributed recover\nassert (x, r) == ('new', [0, 1])")
    kernel.ok(f"%distributed recover x run={names_of_runs(kernel)[1]}\nassert x == 'old'")
    kernel.ok("%distributed recover r rank=1\nassert r == 1")
    kernel.fails("%distributed recover run=none", "UsageError", "no job 'none'")
    kernel.fails("%distributed recover rum=a", "UsageError", "does not take rum")
    with Kernel(environment={"XDG_STATE_HOME": str(kernel.state)}) as elsewhere:
        elsewhere.fails("%distributed recover", "UsageError", "nothing has been saved by this folder's runs")


def test_finished_work_outlasts_the_kernel(own_kernel):
    kernel = own_kernel
    kernel.ok(
        "import os, time, xeus_distributed\nitems = [0, 1, 2]\nclass Score:\n    def get(self): return self.value"
    )
    kernel.start("""
        %%distributed nprocs=1 each=items as=item gather=score
        xeus_distributed.report(loss=1.0)
        if item == 2: print("ready"); time.sleep(600)
        score = Score(); score.value = item
    """).until_shown("ready")
    wait_until(lambda: len(list(kernel.state.rglob("save.*"))) == 2)
    kernel.restart()
    kernel.ok("%distributed recover\nassert [one and one.get() for one in score] == [0, 1, None]")
    (lock,) = kernel.state.rglob("lock")
    lock.unlink()
    assert len({kernel.ok("import time; time.sleep(0.3)\n%distributed runs").saved_text for _ in range(2)}) == 1


def test_a_damaged_save_is_named_and_the_one_before_it_is_used():
    with Kernel() as kernel:
        digests, store = training.untouched_run(kernel, "plain"), kernel.state / "xeus-distributed"
        shutil.rmtree(store)
        cell = training.start(kernel, "plain", "autosave=0.002")
        wait_until(lambda: training.saves_in(store, "0.0"))
        kernel.interrupt()
        cell.finish()
        kernel.ok("%distributed recover")
        weights = kernel.value("bytes(model['weights'][:8])")
        kernel.restart()
        (newest,) = (path for path in store.glob("*/saves/blobs/*") if path.read_bytes().startswith(weights))
        newest.write_bytes(b"?" + newest.read_bytes()[1:])
        said = training.recover_and_check(kernel, digests)
        assert f"{newest.name}: it does not match its checksum" in said and "autosaved" in said


def test_autosaves_replace_each_other():
    with Kernel() as kernel:
        store, seen = kernel.state / "xeus-distributed", set()
        cell = training.start(kernel, "plain", "autosave=0.001")
        wait_until(lambda: seen.update(training.saves_in(store, "0.0")) or len(seen) > 3, 30)
        kernel.interrupt()
        cell.finish()
        assert len(training.saves_in(store, "0.0")) == 2


def test_store_names_the_folder_and_takes_over_none_of_the_users(own_kernel):
    kernel = own_kernel
    (kernel.folder / "data").touch()
    kernel.fails(f"{D} store=.\npass", "UsageError", "holds other files")
    kernel.fails(f"{D} store=data/below\npass", "UsageError", "cannot write to")
    kernel.ok("%distributed config store='kept here'")
    kernel.fails(f"{D} pull=x\nx = 1\n1 / 0", "RankError")
    kernel.ok(f"{D} background=j\npass")
    kernel.ok("%distributed attach j")
    assert len(names_of_runs(kernel)) == 2 and not (kernel.state / "xeus-distributed").exists()
    assert "j " in terminal(kernel.state, "jobs", "--store", str(kernel.folder / "kept here")).stdout
    kernel.restart()
    kernel.ok("%distributed config store='kept here'\n%distributed recover\nassert x == 1")


@pytest.mark.parametrize("value", ["0", "-1", "soon", "1e99"])
def test_a_bad_interval_is_refused(xkernel, value):
    xkernel.fails(f"{D} autosave={value}\npass", "UsageError", "minutes above 0, or off")


def test_a_name_that_is_used_again_moves_the_earlier_runs(xkernel):
    for number in range(3):
        xkernel.ok(f"%%distributed nprocs=1 background=again pull=x\nx = {number}")
        xkernel.ok("%distributed attach again")
    for name, number in (("again.2", 0), ("again.1", 1), ("again", 2)):
        xkernel.ok(f"%distributed attach {name}\nassert x == {number}")


def test_past_the_budget_only_bound_results_go_the_oldest_first():
    with SmallDisk() as disk, Kernel(**disk.for_kernel) as kernel:
        cell = "%%distributed nprocs=1 pull=x\nimport os, xeus_distributed\nxeus_distributed.report(loss=1.0)\n"
        cell += "x = os.urandom(1_500_000)\n"
        kernel.fails(f"{cell}1 / 0", "RankError")
        (unrecovered,) = names_of_runs(kernel)
        made = []
        for _ in range(5):
            kernel.ok(cell)
            made.append(names_of_runs(kernel)[0])
        assert names_of_runs(kernel) == [made[4], made[3], unrecovered]


def test_a_tilde_in_store_is_the_home(tmp_path):
    with Kernel(environment={"HOME": str(tmp_path)}) as kernel:
        kernel.ok("lr = 1\n%distributed config store=~/by_default")
        kernel.ok(f"{D}\n{CURVE}")
        kernel.ok(f"{D} store=~/by_cell\n{CURVE}")
        assert len(list(tmp_path.glob("by_*/*/job.json"))) == 2 and not (kernel.folder / "~").exists()
