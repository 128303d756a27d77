"""A call of a `@distributed` function is a cell."""

import os
import subprocess
import sys

import pytest

IMPORTS = "import os\nfrom xeus_distributed import RankError, distributed\n"


def test_a_call_takes_arguments_closures_and_globals_and_returns_rank_0s_value(kernel):
    cell = kernel.ok(f"""{IMPORTS}
offset = 100
def make(scale, **options):
    @distributed(nprocs=2, **options)
    def compute(x, *, plus=0):
        print("in", os.environ["RANK"])
        return x * scale + plus + offset + int(os.environ["RANK"])
    return compute
names = set(globals())
values = [make(10)(1, plus=2), make(20, gather=True)(1), make(1, each=[1, 2, 3])()]
new_names = set(globals()) - names
""")
    assert kernel.value("values, new_names") == ([112, [120, 121], [101, 102, 103]], {"names", "values"})
    assert cell.out.count("[rank 1] in 1") == 2


@pytest.mark.parametrize("cell", ["seen = read()", "%%distributed group=g nprocs=2 pull=seen\nseen = string.digits"])
def test_what_a_widget_or_a_silent_request_changes_between_cells_is_seen(kernel, cell):
    kernel.ok(f"""{IMPORTS}
import ipywidgets, string
box, digits = ipywidgets.Text(), string.digits
box.observe(lambda change: setattr(string, "digits", change.new), "value")
read = distributed(nprocs=2, group="g")(lambda: string.digits)
""")
    typed = {"comm_id": kernel.value("box.model_id"), "data": {"method": "update", "state": {"value": "typed"}}}
    for kind, content, expected in [
        ("comm_msg", typed, "typed"),
        ("execute_request", {"code": "string.digits = digits", "silent": True}, "0123456789"),
    ]:
        kernel.ok(cell)
        kernel.client.shell_channel.send(kernel.client.session.msg(kind, content))
        kernel.ok(cell)
        assert kernel.value("seen") == expected


def test_defaults_apply_and_a_call_inside_a_rank_is_ordinary(xkernel):
    xkernel.ok(f"""{IMPORTS}
%distributed config nprocs=3
@distributed
def inner(): return os.getpid(), os.environ["WORLD_SIZE"]
@distributed(gather=True, env={{"WORD": "a b=c {{d}}"}})
def outer(): return inner() == (os.getpid(), "3"), os.environ["WORD"]
""")
    assert xkernel.value("outer()") == [(True, "a b=c {d}")] * 3


def test_a_groups_ranks_keep_what_they_loaded_between_calls(xkernel):
    xkernel.ok("%%distributed nprocs=2 group=g\nloaded = [rank]")
    xkernel.ok(f"{IMPORTS}@distributed(group='g', gather=True)\ndef serve(x):\n    loaded.append(x)\n    return loaded")
    assert xkernel.value("serve('a'), serve('b')") == ([[0, "a"], [1, "a"]], [[0, "a", "b"], [1, "a", "b"]])


def test_a_failure_can_be_caught_and_names_the_line(xkernel):
    xkernel.ok(f"""{IMPORTS}
@distributed(nprocs=2)
def divide(by):
    return 1 / (by + int(os.environ["RANK"]))
try:
    divide(-1)
except RankError as error:
    caught = error.rank, "return 1 / (by" in error.remote_traceback, error.remote_traceback.count(", line ")
""")
    assert xkernel.value("caught, divide(2)") == ((1, True, 1), 0.5)


@pytest.mark.parametrize(
    ("code", "name", "words"),
    [
        ("distributed(nproc=2)", "TypeError", "did you mean nprocs="),
        ("distributed(2)", "TypeError", "by name"),
        ("distributed(gather='x')", "TypeError", "True or False"),
        ("distributed(nprocs='2 group=g')(len)([])", "UsageError", "nprocs"),
        ("distributed(nprocs=1)(len)(__import__('threading').Lock())", "UsageError", "lock"),
    ],
)
def test_a_wrong_call_is_refused(xkernel, code, name, words):
    xkernel.fails(IMPORTS + code, name, words)


def test_an_optuna_search_with_pruned_trials(xkernel):
    xkernel.ok(f"""{IMPORTS}
import optuna
@distributed(nprocs=1)
def score(x):
    if x == 2:
        raise optuna.TrialPruned
    return x * x
study = optuna.create_study(sampler=optuna.samplers.GridSampler({{"x": [1, 2, 3]}}))
study.optimize(lambda trial: score(trial.suggest_int("x", 1, 3)))
""")
    assert xkernel.value("study.best_value, sorted(one.state.name for one in study.trials)") == (
        1,
        ["COMPLETE", "COMPLETE", "PRUNED"],
    )


def test_a_plain_script_needs_no_main_guard(tmp_path):
    (tmp_path / "helper.py").write_text(
        f"{IMPORTS}@distributed(nprocs=2, gather=True)\ndef ranks(): return os.environ['RANK']"
    )
    (tmp_path / "script.py").write_text(f"""{IMPORTS}
import helper, xeus_distributed
print("once")
FACTOR = 3
@distributed(nprocs=2)
def work(count):
    return xeus_distributed.map(lambda x: x * FACTOR, range(count))
print(work(3), helper.ranks())
distributed(nprocs=1)(lambda: 1 / 0)()
""")
    variables = {**os.environ, "XDG_STATE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    ran = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert ran.stdout == "once\n[0, 3, 6] ['0', '1']\n", ran.stderr
    assert (
        ran.returncode == 1 and "rank 0 failed: ZeroDivisionError" in ran.stderr and not list(tmp_path.glob("xdist-*"))
    )
