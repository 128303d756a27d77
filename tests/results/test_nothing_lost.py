"""Checks before the launch, saves after a failure, `%distributed recover`, and time for a rank that handles a Stop."""

import pytest

from ..support.jobs import AFTER_RANK_0
from ..support.kernel import WITH_500_MB, Kernel, wait_until

D = "%%distributed nprocs=2"


def test_a_result_that_the_cell_cannot_have_is_refused_before_it_runs(kernel):
    kernel.ok("items, old = [1], 1\ndef train():\n    global best\n    best = 1")
    ran = "open('ran', 'w')\nhistory = score = 1"
    kernel.fails(f"{D} pull=score,histroy\n{ran}", "UsageError", "pull=histroy", "did you mean history?")
    kernel.fails(f"{D} each=items as=item gather=scor\n{ran}", "UsageError", "did you mean score?")
    kernel.fails(f"{D} pull=old\n{ran}", "UsageError", "push=old")
    assert not (kernel.folder / "ran").exists()
    assert kernel.ok(f"{D} pull=best gather=rank\ntrain()").err == ""
    assert "pull=made" in kernel.ok(f"{D} pull=made\nexec('ma' + 'de = 1')").err
    kernel.ok(f"{D} group=g\nkept = 1")
    kernel.ok(f"{D} group=g pull=kept\npass")
    kernel.fails(f"{D} group=g pull=kpet\npass", "UsageError", "did you mean kept?")


@pytest.mark.parametrize("group", ["none", "g"])
@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ("pull=model,log", "log = open('log', 'w')"),
        ("pull=model gather=acc", "if rank == 0: acc = 1"),
        ("pull=model", "1 / 0"),
        ("pull=model", "1 / (1 - rank); time.sleep(600)"),
        ("pull=model", "os.abort() if rank else time.sleep(600)"),
        ("pull=model timeout=3", "time.sleep(600)"),
        ("pull=bad,model", "bad = [model, Unbuildable()]"),
    ],
)
def test_what_a_failed_cell_trained_can_be_recovered(xkernel, group, options, ending):
    xkernel.ok("""
        import os, time
        model = {"steps": 0}
        class Unbuildable:
            def __reduce__(self): return int, ("not a number",)
        def meet():
            open(f"{os.environ['TORCHELASTIC_RUN_ID']}.{rank}", "w")
            while not os.path.exists(f"{os.environ['TORCHELASTIC_RUN_ID']}.{1 - rank}"): time.sleep(0.01)
    """)
    cell = f"{D} group={group} {options}\nmodel['steps'] += 5\nmeet()\n{ending}"
    xkernel.fails(cell, "RankError", "%distributed recover")
    assert xkernel.value("model") == {"steps": 0}
    assert "Bound `model`" in xkernel.ok("%distributed recover").out
    assert xkernel.value("model") == {"steps": 5}
    if "acc" in options:
        assert xkernel.value("acc") == [1, None]
    assert "bad" not in xkernel.value("list(globals())")
    xkernel.ok("%distributed recover --discard")


def test_recover_takes_names_and_keeps_a_longer_runs_value(own_kernel):
    kernel = own_kernel
    kernel.fails("%distributed recover", "UsageError", "nothing has been saved")
    kernel.fails(f"{D} pull=a,b\nimport time\na = b = ['long']\ntime.sleep(2.5)\n1 / 0", "RankError")
    kernel.fails("%distributed recover c", "UsageError", "`c`", "`a`, `b`")
    kernel.fails(f"{D} pull=a\na = ['short']\n1 / 0", "RankError", "recover --earlier a")
    assert "Saved for %distributed recover: a, b" in kernel.ok("%distributed status").out
    kernel.ok("%distributed recover")
    assert kernel.value("a, 'b' in globals()") == (["short"], False)
    kernel.ok("%distributed recover --earlier a\n%distributed recover b")
    assert kernel.value("a, a is b") == (["long"], True)


def test_a_missing_result_is_an_error_in_its_place(kernel):
    kernel.ok("import os\nxs, y = [0, 1, 2], 'old'")
    kernel.fails(f"{D} pull=y\ny = 1\nos._exit(0)", "RankError", "rank 0", "os._exit()")
    assert kernel.value("y") == "old"
    kernel.fails(f"{D} each=xs as=x gather=y\nif x == 1: os._exit(0)\ny = x", "RankError", "trial 1")
    assert kernel.value("[one if type(one) is int else type(one).__name__ for one in y]") == [0, "RankError", 2]
    kernel.fails(f"{D} each=xs as=x gather=y\ny = x\n1 / (x - 1)", "RankError", "%distributed recover")
    kernel.ok("%distributed recover")
    assert kernel.value("y") == [0, 1, 2]


def test_the_failure_shows_while_the_ranks_are_still_saving(xkernel):
    cell = xkernel.start(f"""
        {D} pull=slow
        import os, time
        class Slow:
            def __reduce__(self):
                while not os.path.exists("saved"): time.sleep(0.01)
                return int, ()
        slow = Slow()
        raise ValueError("the cause")
    """).until_shown("ValueError: the cause")
    assert not cell.until_shown("saving results").idle
    (xkernel.folder / "saved").touch()
    assert "%distributed recover" in cell.finish().text


def stop_when_ready(kernel, code):
    cell = kernel.start(code).until_shown("ready", 2)
    kernel.interrupt()
    return cell


TRAIN = "try:\n    print('ready'); time.sleep(600)\nexcept KeyboardInterrupt:\n"
HANDLERS = {
    "in the handler": f"{TRAIN}    save()\n    raise",
    "after the handler": f"{TRAIN}    pass\nsave()",
    "by a flag": "stops = []\nsignal.signal(signal.SIGINT, lambda *_: stops.append(1))\nprint('ready')\n"
    "while not stops: time.sleep(0.01)\nsave()",
}
SAVE = """
import os, signal, time
def save():
    with open(f"checkpoint{rank}", "w", buffering=1) as file:
        file.write("half\\n"); time.sleep(seconds); file.write("whole")
"""


@pytest.mark.parametrize("group", ["none", "g"])
def test_ranks_that_catch_a_stop_and_finish_have_their_results_bound(kernel, group):
    cell = stop_when_ready(kernel, f"{D} group={group} grace=600 pull=m\nimport time\n{TRAIN}    m = 'caught'")
    assert cell.finish().ename == "KeyboardInterrupt" and "results are bound" in cell.text
    assert kernel.value("m") == "caught"


@pytest.mark.parametrize(("group", "way"), [("g", "in the handler"), *(("none", way) for way in HANDLERS)])
def test_a_slow_save_after_one_stop_is_whole(xkernel, group, way):
    xkernel.ok(f"{SAVE}seconds = {6.5 if group == 'g' else 4}")
    cell = stop_when_ready(xkernel, f"{D} group={group}\n{HANDLERS[way]}").until_shown("ranks 0-1 still handling")
    assert cell.finish(20).ename == "KeyboardInterrupt" and "killed" not in cell.text and "has ended" not in cell.text
    assert [(xkernel.folder / f"checkpoint{rank}").read_text() for rank in (0, 1)] == ["half\nwhole"] * 2


@pytest.mark.parametrize(("options", "second_stop"), [("grace=0.5", False), ("grace=600", True)])
def test_a_rank_that_is_killed_in_its_clean_up_is_named(xkernel, options, second_stop):
    xkernel.ok(f"{SAVE}seconds = 600")
    cell = stop_when_ready(xkernel, f"{D} {options}\n{HANDLERS['in the handler']}").until_shown("still handling")
    if second_stop:
        xkernel.interrupt()
    assert "ranks 0-1 were killed during clean-up" in cell.finish().text


def test_a_rank_that_swallows_the_stop_gets_no_grace_and_is_saved(xkernel):
    code = f"""
        {D} grace=600 pull=steps
        import time
        steps = []
        while True:
            try:
                steps.append(1); len(steps) > 1 or print("ready"); time.sleep(0.5)
            except KeyboardInterrupt:
                continue
    """
    cell = stop_when_ready(xkernel, code)
    assert "%distributed recover" in cell.finish(20).text and "clean-up" not in cell.text
    xkernel.ok("%distributed recover\nassert steps")


def test_without_a_store_a_save_that_does_not_fit_in_memory_is_skipped_and_the_rest_is_kept():
    with Kernel(environment={"XDG_STATE_HOME": "/dev/null/state"}, prefix=WITH_500_MB) as kernel:
        kernel.ok("import numpy")
        cell = f"{D} pull=large,small\nlarge, small = numpy.zeros(600_000_000, 'u1'), [1]\n1 / 0"
        kernel.fails(cell, "RankError", "`large` was not saved", "does not fit in memory", "saved `small`")
        kernel.ok("%distributed recover\nassert small == [1]")
        kernel.ok("numpy.memmap('file', 'u1', 'w+', shape=2 * 10**9); part = numpy.memmap('file', 'u1', 'c')[::2]")
        kernel.fails(f"{D}\npart.sum()", "UsageError", "`part`", "memory is free")


def test_a_thread_between_cells_can_display_but_not_ask(kernel):
    kernel.ok("""
        %%distributed nprocs=1 group=g
        import os, threading, time
        def later():
            while not os.path.exists("now"): time.sleep(0.01)
            display("between cells")
            try:
                input()
            except EOFError:
                os.remove("now")
        threading.Thread(target=later).start()
    """)
    (kernel.folder / "now").touch()
    wait_until(lambda: not (kernel.folder / "now").exists())
    cell = kernel.start("%%distributed group=g\nprint(input())", allow_stdin=True)
    kernel.prompt()
    kernel.client.input("answer")
    assert "between cells" in cell.finish().saved_text and "answer" in cell.out


def test_a_rank_that_is_paused_with_a_lock_that_its_save_needs_is_still_saved(xkernel):
    cell = xkernel.start(f"""
        {D} pull=guarded
        import os, threading, time
        lock = threading.Lock()
        class Guarded:
            def __reduce__(self):
                open("needs lock", "w")
                with lock: return str, ("saved",)
        while rank and not os.path.exists("locked"): time.sleep(0.01)
        1 / (1 - rank)
        guarded = Guarded()
        with lock:
            open("locked", "w")
            while not os.path.exists("needs lock"): time.sleep(0.01)
        time.sleep(600)
    """)
    assert "rank 0 ran on for a moment" in cell.finish(30).err
    xkernel.ok("%distributed recover\nassert guarded == 'saved'")


def test_after_attach_one_ranks_result_and_anothers_save_are_recovered_together(xkernel):
    xkernel.ok(f"{D} background=job gather=score\nscore = rank{AFTER_RANK_0}if rank: 1 / 0")
    xkernel.fails("%distributed attach job", "RankError", "ZeroDivisionError")
    xkernel.ok("%distributed recover")
    assert xkernel.value("score") == [0, 1]


def test_a_rank_gets_no_further_between_its_save_and_its_end(xkernel):
    code = f"""
        {D} gather=count
        import os, time
        while rank and not os.path.exists("count"): time.sleep(0.01)
        assert not rank
        count, file = 0, open("count", "wb", buffering=0)
        while True:
            count += 1
            file.write(b"x")
    """
    xkernel.fails(code, "RankError", "saved `count`")
    xkernel.ok("%distributed recover")
    assert xkernel.value("count[0]") - (xkernel.folder / "count").stat().st_size in (0, 1)
