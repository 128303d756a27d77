"""Tidy stderr, `view=` and tracebacks."""

NOISY = """
    %%distributed nprocs=3 {}
    import os, sys, time, warnings
    open(f"here-{{os.environ['MASTER_PORT']}}-{{rank}}", "w").close()
    while not all(os.path.exists(f"here-{{os.environ['MASTER_PORT']}}-{{other}}") for other in range(3)):
        time.sleep(0.001)
    print("same")
    print(f"[rank{{rank}}]:[W1226 16:57:0{{rank}}.975 reducer.cpp:1] same", file=sys.stderr)
    warnings.simplefilter("always")
    for _ in range(5):
        warnings.warn("again")
    sys.stderr.write("\\r 10%|#  | 1/10 [00:01<00:09,  1.00it/s, loss=[1]]  ")
    print("glued", rank, file=sys.stderr)
    sys.stderr.write("\\r100%|###| 10/10 [00:10<00:00,  1.00it/s]\\n")
"""


def test_stderr_is_folded_and_bars_are_no_errors(kernel):
    cell = kernel.ok(NOISY.format(""))
    assert cell.lines == [f"[rank {rank}] same" for rank in range(3)]
    first, warning, code, *glued, repeats = cell.err.splitlines()
    assert first.startswith("[ranks 0-2] [rank") and warning.endswith("UserWarning: again") and "warnings.warn" in code
    assert sorted(glued) == [f"[rank {rank}] glued {rank}" for rank in range(3)]
    assert repeats.startswith("[ranks 0-2] (12 more times)")
    assert cell.saved_text.count("] 100%|###|") == 3


def test_plain_shows_every_line_as_it_was_written(xkernel):
    cell = xkernel.ok(NOISY.format("view=plain"))
    assert cell.err.count("UserWarning") == 15 and cell.err.count("]]  glued") == 3 and cell.err.count("100%|") == 3


def test_a_line_that_one_rank_writes_does_not_wait_for_the_end(xkernel):
    cell = xkernel.start(
        "%%distributed nprocs=2\nimport sys, time\nrank and print('alone', file=sys.stderr)\ntime.sleep(600)"
    )
    assert cell.until_shown("alone").err == "[rank 1] alone\n"
    xkernel.interrupt()
    cell.finish()


def test_tabs_hold_each_ranks_last_lines_as_text(kernel):
    cell = kernel.ok(
        "%%distributed nprocs=2 view=tabs\nfor line in range(50_000 if rank else 1):\n    print('<i>', line)"
    )
    assert cell.out == "" and "[rank 0] <i> 0\n[rank 1] … " in cell.panel and cell.panel.endswith("[rank 1] <i> 49999")
    assert "<i>" not in cell.panels[-1]["text/html"] and cell.panels[-1]["text/html"].count("<label") == 2


def test_the_users_own_frames_stand_out(xkernel):
    cell = xkernel.fails("%%distributed nprocs=1\nimport json\njson.loads('{')", "RankError")
    marked = [line for line in cell.of_type("error")[0]["traceback"][:-1] if line.startswith("\x1b[")]
    assert len(marked) == 2 and "Cell In[" in marked[0] and "json.loads" in marked[1] and "decoder.py" in cell.traceback


def test_the_count_of_a_librarys_repeated_warning_is_folded_with_it(kernel):
    cell = kernel.ok("""
        %%distributed nprocs=1
        import numpy, warnings
        warnings.simplefilter("always")
        for _ in range(3): numpy.nanmax([numpy.nan]), numpy.mean([])
    """)
    (block,) = (data["text/html"] for data in cell.saved if "<details" in data.get("text/html", ""))
    assert "2 warnings from libraries" in block and "(2 more times)" in block and "-packages/" not in cell.err
    assert "(2 more times) <ipython-input" in cell.err


def test_libraries_warnings_are_folded_and_their_short_bars_leave_no_line(kernel):
    cell = kernel.ok("""
        %%distributed nprocs=2
        import numpy, tqdm.auto, transformers, warnings
        numpy.mean([]), warnings.warn("<mine>")
        for _ in transformers.utils.logging.tqdm(range(3), desc="Writing shards"): pass
        for _ in tqdm.auto.trange(3, desc="epoch"): pass
    """)
    (block,) = (data["text/html"] for data in cell.saved if "<details" in data.get("text/html", ""))
    assert "RuntimeWarning" in block and "_methods.py" not in cell.err and "UserWarning: <mine>" in cell.err
    assert "Writing shards" not in cell.saved_text and cell.saved_text.count("epoch: 100%") == 2
