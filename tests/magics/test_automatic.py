"""`%distributed auto`."""


def test_every_cell_runs_on_the_ranks_with_its_own_line_numbers(kernel):
    kernel.ok("base = 10\n%distributed config nprocs=2 group=main\n%distributed auto on")
    kernel.ok("own = base + rank")
    assert kernel.ok("import asyncio\nawait asyncio.sleep(0)\nprint(own)").lines == ["[rank 0] 10", "[rank 1] 11"]
    kernel.fails("x = 1\n1 / 0", "RankError", "line 2, in <module>\n    1 / 0")
    assert kernel.ok("%%distributed ranks=1\nprint(own)").lines == ["[rank 1] 11"]
    # These are for the notebook: magics alone, and the front end's own code.
    assert kernel.ok("# once\n!echo once").out.split() == ["once"]
    assert kernel.ok("print('own' in dir())", store_history=False).out == "False\n"
    kernel.fails("%distributed auto maybe", "UsageError", "auto on")
    kernel.ok("%distributed auto off")
    assert kernel.ok("print(base)").out == "10\n"
