import os
import shutil
import signal

import pytest

from ..support.kernel import is_gone, wait_until


@pytest.fixture
def kernel(kernel):
    kernel.ok("%distributed config nprocs=2 group=main")
    return kernel


def test_groups_keep_their_variables_side_by_side_until_stopped(kernel):
    kernel.ok("%%distributed\nx = rank")
    main = kernel.rank_pids()
    kernel.ok("%%distributed group=other nprocs=1\nx = 'other'")
    other = kernel.rank_pids()
    assert kernel.ok("%%distributed\nprint(x)").lines == ["[rank 0] 0", "[rank 1] 1"]
    assert kernel.ok("%%distributed group=other\nprint(x)").lines == ["[rank 0] other"]
    kernel.fails("%%distributed group=none\nx", "RankError", "NameError")
    status = kernel.ok("%distributed status").out
    assert all(f"pid {pid}" in status for pid in main + other) and "MiB" in status and "nprocs=2 group=main" in status
    kernel.ok("%distributed stop other")
    assert is_gone(other[0]) and not is_gone(main[0])
    kernel.fails("%distributed stop other", "UsageError", "no group 'other'", "main")
    kernel.ok("%distributed stop")
    assert all(map(is_gone, main))
    assert kernel.ok("%distributed config reset").out == "Defaults: none\n"
    kernel.fails("%distributed staus", "UsageError", "did you mean status")


def test_a_cell_cannot_contradict_its_group(kernel):
    kernel.ok("%%distributed\nx = 1")
    kernel.fails("%%distributed nprocs=3\nx = 2", "UsageError", "nprocs=2")
    kernel.fails("%%distributed gpus=none\nx = 2", "UsageError", "devices")
    kernel.fails("%%distributed ranks=2\nx = 2", "UsageError", "rank 2")
    kernel.ok("%%distributed nprocs=2\nassert x == 1")


def test_ranks_runs_on_some_only(kernel):
    kernel.ok("base = 10")
    assert kernel.ok("%%distributed ranks=1 pull=x\nx = base + rank\nprint('ran')").out == "[rank 1] ran\n"
    assert kernel.value("x") == 11
    assert kernel.ok("%%distributed\nprint(base)").lines == ["[rank 0] 10", "[rank 1] 10"]


def test_only_what_changed_in_the_notebook_is_sent_again(kernel):
    kernel.ok("history, lr, K = [], 1, 1\ndef f():\n    return K")
    kernel.ok("%%distributed\nhistory.append(f())\nlr = lr")
    kernel.ok("K, lr = 2, 5")
    kernel.ok("%%distributed\nhistory.append(f())\nassert lr == 5\nlr = 1")
    kernel.ok("def f():\n    return -K")
    kernel.ok("%%distributed pull=history\nhistory.append(f())")
    assert kernel.value("history") == [1, 2, -2]
    kernel.ok("%%distributed\nhistory.append(0)")
    kernel.ok("%%distributed push=lr\nassert history == [1, 2, -2, 0] and lr == 5")
    kernel.ok("history.clear()")
    kernel.ok("%%distributed\nassert history == []")


def test_a_group_follows_the_notebooks_directory_and_environment(kernel):
    kernel.ok("import os")
    kernel.ok("%%distributed\npass")
    kernel.ok("os.makedirs('inner', exist_ok=True); os.chdir('inner'); os.environ['LATER'] = 'yes'")
    cell = kernel.ok(
        "%%distributed show=0 args=-v\n"
        "import sys\n"
        "print(os.path.basename(os.getcwd()), os.environ['LATER'], sys.argv[1:])"
    )
    kernel.ok("os.chdir('..')")
    assert cell.out == "[rank 0] inner yes ['-v']\n"


def test_errors_and_interrupts_keep_the_ranks(kernel):
    kernel.ok("%%distributed\nimport asyncio, sys, time\nkept = rank")
    pids = kernel.rank_pids()
    kernel.fails("%%distributed\n1 / rank\ntime.sleep(600)", "RankError", "rank 0 failed")
    kernel.fails("%%distributed\nsys.exit(2)", "RankError")
    kernel.fails("%%distributed timeout=0.3\nawait asyncio.sleep(600)", "RankError", "timed out")
    cell = kernel.start("%%distributed grace=600\nprint('ready'); time.sleep(600)").until_shown("ready", 2)
    kernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt"
    kernel.ok("%%distributed\nassert kept == rank")
    assert kernel.rank_pids() == pids


def test_a_rank_that_dies_in_a_cell_ends_the_group(kernel):
    kernel.fails(
        "%%distributed\nimport os\nx = 1\nif rank:\n    os._exit(0)", "RankError", "rank 1 exited", "variables are gone"
    )
    assert kernel.leftovers() == []
    kernel.fails("%%distributed\nx", "RankError", "NameError")


def test_a_rank_that_cannot_be_freed_ends_the_group(xkernel):
    xkernel.ok("%%distributed nprocs=1 group=g\nimport signal, time")
    xkernel.fails(
        "%%distributed group=g timeout=0.3\nsignal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)",
        "RankError",
        "line 2",
        "variables are gone",
    )


def test_a_death_between_cells_is_reported_by_the_next(kernel):
    kernel.ok("%%distributed\nx = 1")
    pids = kernel.rank_pids()
    os.kill(pids[1], signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, pids)))
    assert "has ended" in kernel.ok("%distributed status").out
    assert (
        kernel.fails("%%distributed\nprint('ran')", "RankError", "rank 1 died of SIGKILL", "variables are gone").out
        == ""
    )
    kernel.ok("%%distributed\nassert 'x' not in dir()")


def test_what_a_rank_prints_between_cells_is_kept(kernel):
    kernel.ok("""
        %%distributed ranks=1
        import os, threading, time
        def later():
            while not os.path.exists("speak"):
                time.sleep(0.01)
            print("between cells")
            os.rename("speak", "spoken")
        threading.Thread(target=later).start()
    """)
    (kernel.folder / "speak").touch()
    wait_until((kernel.folder / "spoken").exists)
    assert kernel.ok("%%distributed\npass").out == "[rank 1] between cells\n"


def test_the_ranks_own_functions_see_edits_and_their_class_state_stays(kernel):
    kernel.ok("class Box:\n    count = 0\nbox = Box()\ndef f():\n    return 1")
    kernel.ok("%%distributed\nBox.count, box.trained = 5, True\ndef g():\n    return f()")
    kernel.ok("other = Box()\ndef f():\n    return 2")
    assert kernel.ok("%%distributed\nassert (g(), other.count, box.trained) == (2, 5, True)").err == ""
    kernel.ok("box.edited = True")
    assert kernel.ok("%%distributed\nassert box.edited and box.trained").err == ""


def test_a_group_survives_a_temp_cleaner_and_early_interrupts(kernel):
    kernel.ok("%%distributed\nimport time\nkept = 1")
    for folder in kernel.temp.glob("xdist-*"):
        shutil.rmtree(folder)
    kernel.ok("%%distributed\nassert kept")
    kernel.ok("import os, signal, sys")
    for _ in range(5):
        # The signal comes as the core is handed the cell, before any rank has heard of it.
        kernel.ok(
            "sys.setprofile(lambda _, event, what: event == 'c_return' and what.__name__ == 'start' and "
            "(sys.setprofile(None), os.kill(os.getpid(), signal.SIGINT)))"
        )
        kernel.fails("%%distributed\ntime.sleep(600)", "KeyboardInterrupt")
    kernel.ok("%%distributed\nassert kept")


def test_stopping_a_group_flushes_its_files(kernel):
    kernel.ok("%%distributed ranks=0\nlog = open('group.log', 'w')\nlog.write('kept');")
    kernel.ok("%distributed stop main")
    assert (kernel.folder / "group.log").read_text() == "kept"


def test_an_edited_helper_reaches_an_object_that_the_ranks_built(kernel):
    kernel.ok("def act(x): return x\nclass Net:\n    def forward(self, x): return act(x)")
    kernel.ok("%%distributed\nnet = Net()")
    kernel.ok("def act(x): return -x")
    kernel.ok("%%distributed\nassert net.forward(1) == -1")


def test_a_name_pulled_from_some_ranks_reaches_the_others(kernel):
    kernel.ok("%%distributed ranks=0 pull=best\nbest = 7")
    kernel.ok("%%distributed\nassert best == 7")


def test_replacing_a_value_says_so_and_names_what_still_holds_the_old_one(kernel):
    kernel.ok("class Box:\n    def __init__(self, item): self.item = item\nmodel, state = Box([Box(0)]), {'lr': 1}")
    kernel.ok("%%distributed pull=model\noptimizer, other = Box(model.item[0]), Box(state['lr'])")
    assert kernel.ok("%%distributed\nmodel, optimizer;").err == ""
    kernel.ok("model.item.clear(); state['lr'] = 2")
    notices = kernel.ok("%%distributed\nmodel, state;").err.splitlines()
    assert len(notices) == 2 and "`model` has changed" in notices[0]
    assert "the ranks' `optimizer` still refers to the `model`" in notices[1]


def test_a_cell_can_opt_out_of_the_defaults(kernel):
    kernel.ok("%distributed config ranks=0 pull=missing")
    assert len(kernel.ok("%%distributed group=none pull=none\nprint(rank)").lines) == 2


def test_reading_a_number_from_the_ranks_replaces_nothing(kernel):
    kernel.ok("state = [0]\ndef train():\n    state[0] += 10\n    return 1")
    kernel.ok("%%distributed\nloss = train()")
    kernel.ok("kept, state = state, [-1]")
    kernel.ok("%%distributed\nloss;")
    kernel.ok("state = kept")
    kernel.ok("%%distributed\nassert state == [10]")


def test_what_is_made_again_or_only_shares_a_librarys_object_is_not_called_a_holder(kernel):
    setup = "model = Box(logging.getLogger('a'))\nwrapper = Box(model)"
    cell = "%%distributed\noptimizer = Box(model)"
    kernel.ok("import logging\nclass Box:\n    def __init__(self, item): self.item = item\n" + setup)
    kernel.ok(cell + "\nlog = model.item\nwrapper;")
    kernel.ok(setup.replace("logging.getLogger('a')", "1"))
    assert "still refer" not in kernel.ok(cell).err


def test_a_change_to_an_object_that_two_names_hold_arrives_once(kernel):
    kernel.ok("import torch\nmodel = torch.nn.Sequential(torch.nn.Linear(1, 1))\nhead = model[0]\nhead.log = []")
    kernel.ok("%%distributed pull=model\nmodel, head")
    kernel.ok("head.log.append(1)")
    kernel.ok("%%distributed pull=model\nassert model[0].log == head.log == [1]")
    kernel.ok("model[0].weight.data.fill_(5)")
    kernel.ok("%%distributed pull=model\nmodel")
    assert kernel.value("model[0].weight.item(), head is model[0]") == (5, True)
    kernel.ok("%%distributed\nassert head is model[0] and head.weight == 5")
