def test_each_item_runs_alone_in_a_fresh_process_nprocs_at_a_time(kernel):
    kernel.ok("import os, time\nitems = (lambda x, k=k: x * k for k in range(5))")
    cell = kernel.ok("""
        %%distributed nprocs=2 each=items as=scale gather=result,seen
        start, result = time.time(), scale(10)
        print(result)
        time.sleep(0.3)
        seen = os.getpid(), rank, world_size, start, time.time()
    """)
    assert kernel.value("result") == [0, 10, 20, 30, 40]
    assert cell.lines == [f"[trial {index}] {index * 10}" for index in range(5)]
    seen = kernel.value("seen")
    assert len({one[0] for one in seen}) == 5 and {one[1:3] for one in seen} == {(0, 1)}
    assert max(sum(other[3] <= one[3] < other[4] for other in seen) for one in seen) == 2
    assert any("running" in panel["text/plain"].split("\n")[0] for panel in cell.panels)
    assert cell.panel.startswith("5 trials: 5 done") and len(cell.panel.splitlines()) == 6


def test_a_failed_trial_holds_its_error_and_does_not_stop_the_rest(kernel):
    kernel.ok("import os, xeus_distributed\nvalues = [1, 0, None, 2]")
    code = "%%distributed nprocs=2 each=values as=v gather=inverse\ninverse = os.abort() if v is None else 1 / v"
    cell = kernel.fails(code, "RankError", "2 of 4 trials failed", "ZeroDivisionError", "SIGABRT")
    assert kernel.value("inverse[0], inverse[3], inverse[1].rank, inverse[2].signal") == (1, 0.5, 1, 6)
    assert kernel.value("isinstance(inverse[1], xeus_distributed.RankError)")
    assert "2 done, 2 failed" in cell.panel and "v=0 → failed: ZeroDivisionError" in cell.panel


def test_an_interrupt_keeps_the_finished_trials(kernel):
    kernel.ok("import time; pauses = [0, 600, 0]")
    cell = kernel.start(
        "%%distributed nprocs=1 grace=600 each=pauses as=pause gather=slept\n"
        "print('ready'); time.sleep(pause); slept = pause"
    ).until_shown("ready", 2)
    kernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt" and "trial 1: line 2" in cell.text
    assert kernel.value("[one if one == 0 else type(one).__name__ for one in slept]") == [0, "RankError", "RankError"]


def test_odd_iterables(kernel):
    kernel.ok(
        "import itertools, threading; nothing, number, endless, locks = [], 3, itertools.count(), [1, threading.Lock()]"
    )
    assert "no trial ran" in kernel.ok("%%distributed nprocs=1 each=nothing as=x gather=y\ny = x").err
    assert kernel.value("y") == []
    for name, fragment in [
        ("number", "cannot be iterated"),
        ("endless", "10,000"),
        ("locks", "`locks[1]`"),
        ("numbr", "did you mean number"),
    ]:
        kernel.fails(f"%%distributed nprocs=1 each={name} as=x\nx", "UsageError", fragment)
    kernel.fails("%%distributed nprocs=1 each=nothing\npass", "UsageError", "as=")


def test_a_refused_sweep_keeps_its_generator_and_a_used_one_keeps_the_results(kernel):
    kernel.ok("import threading; lock, items = threading.Lock(), iter([1, 2])")
    kernel.fails("%%distributed nprocs=1 each=items as=x\nlock", "UsageError", "`lock`")
    kernel.ok("%%distributed nprocs=1 each=items as=x gather=x\npass")
    kernel.fails("%%distributed nprocs=1 each=items as=x gather=x\npass", "UsageError", "used up")
    assert kernel.value("x") == [1, 2]


def test_a_refused_sweep_does_not_use_up_its_generator(kernel):
    kernel.ok("items = (x for x in range(2))")
    kernel.fails("%%distributed nprocs=1 each=items as=i show=7\npass", "UsageError", "trial 7")
    kernel.ok("%%distributed nprocs=1 each=items as=i gather=i\npass")
    assert kernel.value("i") == [0, 1]
    kernel.ok("items = (1 / x for x in (1, 0))")
    kernel.fails("%%distributed nprocs=1 each=items as=i\npass", "UsageError", "item 1 raised ZeroDivisionError")


def test_trials_of_several_ranks_each_have_a_process_group_and_fail_alone(xkernel):
    cell = xkernel.fails(
        """
        %%distributed nprocs=2 per_trial=2 init=gloo gpus=none each=[1,0,3] as=item gather=total
        import time, torch
        total = torch.tensor(item + rank)
        torch.distributed.all_reduce(total)
        print("of", world_size)
        time.sleep(600 if item == rank == 0 else 0)
        total = int(total) * item // item
        """,
        "RankError",
        "1 of 3 trials failed",
        "rank 1 failed: ZeroDivisionError",
    )
    assert xkernel.value("total[0], total[1].rank, total[2]") == (3, 1, 7)
    assert "[trial 2 rank 1] of 2" in cell.out and "item=3 → total=7" in cell.panel
    xkernel.fails("%%distributed nprocs=1 per_trial=2\n1", "UsageError", "is for a sweep")


def test_quotes_and_blanks_inside_the_brackets_of_each_are_python(kernel):
    kernel.ok("a, b = 1, 2")
    for items in ('["a", "b"]', "list('ab')", "\"['a','b']\""):
        kernel.ok(f"%%distributed nprocs=2 each={items} as=item gather=seen\nseen = item")
        assert kernel.value("seen") == ["a", "b"]


def test_a_trial_unpickles_only_its_own_item(xkernel):
    xkernel.ok("""
        import sys
        def arrive(name, _load):
            sys.__dict__.setdefault("arrived", []).append(name)
            return name
        class Item:
            def __init__(self, name): self.name, self.load = name, bytes(1_000_000)
            def __reduce__(self): return arrive, (self.name, self.load)
        items = [Item(name) for name in "abc"]
    """)
    xkernel.ok("%%distributed nprocs=2 each=items as=item gather=seen\nseen = item, sys.arrived")
    assert xkernel.value("seen") == [(name, [name]) for name in "abc"]


def test_a_pruned_trial_is_no_failure_and_the_best_trial_is_marked(xkernel):
    xkernel.ok("import optuna\nrates = [3, 1, 0, 2]")
    cell = xkernel.ok(
        "%%distributed nprocs=2 each=rates as=rate gather=loss\nif not rate: raise optuna.TrialPruned\nloss = rate"
    )
    assert xkernel.value("loss") == [3, 1, None, 2] and "3 done, 1 pruned" in cell.panel
    assert [line.split()[1] for line in cell.panel.splitlines() if "★ best loss" in line] == ["1"]
