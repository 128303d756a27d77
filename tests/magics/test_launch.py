"""What a rank is, and what bad input does."""

import os

import pytest

from ..support.kernel import Kernel, is_gone

HELLO = "\nprint(rank, world_size)"


def test_each_rank_is_a_new_process_with_torchruns_variables(kernel):
    kernel.ok("import os; before = dict(os.environ)")
    kernel.ok("""
        %%distributed nprocs=3 gather=seen
        import multiprocessing, sys
        seen = dict(os.environ, pid=os.getpid(), name=__name__, python=sys.executable,
                    names=(rank, local_rank, world_size), daemon=multiprocessing.current_process().daemon,
                    heavy={"torch", "IPython"} & set(sys.modules))
    """)
    seen = kernel.value("seen")
    assert len({one["pid"] for one in seen} | {kernel.pid}) == 4
    assert len({(one["MASTER_PORT"], one["TORCHELASTIC_RUN_ID"]) for one in seen}) == 1
    for rank, one in enumerate(seen):
        assert one["names"] == (rank, rank, 3)
        assert [one[name] for name in ("RANK", "LOCAL_RANK", "ROLE_RANK")] == [str(rank)] * 3
        assert [one[name] for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR")] == [
            "3",
            "3",
            "0",
            "127.0.0.1",
        ]
        assert (one["name"], one["daemon"], one["heavy"]) == ("__main__", False, set())
        assert one["python"] == kernel.value("__import__('sys').executable")
        assert is_gone(one["pid"])
    assert kernel.value("dict(os.environ) == before and 'torch' not in __import__('sys').modules")


@pytest.mark.parametrize(
    "line",
    [
        "nprocs = 2",
        "--nprocs 2",
        "--nprocs=2",
        "-n 2",
        "nprocs={n}",
        "nprocs=$n",
        "nprocs={n - 1 + 1}",
        "\tnprocs=2\t",
        "nprocs=2\r",
        "nprocs=2\u00a0timeout=60",
        "nprocs=2  # it's {two}",
    ],
)
def test_every_spelling_means_the_same(kernel, line):
    kernel.ok("n = 2")
    assert kernel.ok(f"%%distributed {line}{HELLO}").lines == ["[rank 0] 0 2", "[rank 1] 1 2"]


@pytest.mark.parametrize(
    ("line", "fragment"),
    [
        ("nprocs=0", "nprocs=0"),
        ("nprocs=-1", "nprocs=-1"),
        ("nprocs=many", "many"),
        ("nprocs=1025", "1024"),
        ("nproc=2", "'nproc'; did you mean nprocs"),
        ("nprocs=2 init=glo", "did you mean gloo"),
        ("nprocs={missing}", "{missing}"),
        ("nprocs=2 args='open", "closing quote"),
        ("nprocs=2 show=2", "rank 2"),
        ("nprocs=2 push=nothing", "no such name"),
        ("nprocs=2 logs=/proc/nowhere", "cannot keep logs"),
        ("gpus=none", "nprocs=auto"),
        pytest.param("nprocs=2 args=" + "x" * 70_000, "64 KiB", id="long line"),
    ],
)
def test_a_wrong_option_starts_nothing(kernel, line, fragment):
    cell = kernel.fails(f"%%distributed {line}\nopen('ran', 'w')", "UsageError", fragment)
    assert len(cell.text.splitlines()) == 1
    assert not (kernel.folder / "ran").exists()


def test_a_wrong_body_is_reported_once_by_line(kernel):
    cell = kernel.fails("%%distributed nprocs=2\nopen('ran', 'w')\nx = = 1", "SyntaxError", "x = = 1", "3")
    assert cell.text.count("SyntaxError") == 1 and "xeus_distributed" not in cell.text
    kernel.fails("%%distributed nprocs=2\nopen('ran', 'w')\nreturn", "SyntaxError", "outside function")
    kernel.fails("%%distributed nprocs=2\n# nothing\n", "UsageError", "no code")
    kernel.fails("%%distributed nprocs=2\n", "UsageError", "empty")
    kernel.ok("huge = 'x = 1\\n' * 1_000_000")
    kernel.fails("get_ipython().run_cell_magic('distributed', 'nprocs=1', huge)", "UsageError", "4 MiB")
    assert not (kernel.folder / "ran").exists()


def test_a_failed_cell_stops_run_all(kernel):
    kernel.start("import time; time.sleep(0.3)")
    first = kernel.start("%%distributed nprocs=0\npass", stop_on_error=True)
    second = kernel.start("ran = True", stop_on_error=True)
    assert (first.finish().status, second.finish().status) == ("error", "aborted")
    assert kernel.value("'ran' in dir()") is False


@pytest.mark.parametrize(
    ("change", "ename", "fragment"),
    [
        ("os.environ['TMPDIR'] = '/proc'", "UsageError", "cannot write to the temp folder /proc"),
        (
            "os.environ['TMPDIR'] += '/' + 'long' * 30; os.mkdir(os.environ['TMPDIR'])",
            "UsageError",
            "too long for a socket",
        ),
        ("sys.executable = '/no/such/python'", "RankError", "cannot run /no/such/python"),
        ("os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')", "UsageError", "directory no longer exists"),
    ],
)
def test_a_launch_that_cannot_work_gives_one_error(kernel, change, ename, fragment):
    kernel.ok(f"import os, sys; kept = os.environ['TMPDIR'], sys.executable, os.getcwd(); x = 1; {change}")
    cell = kernel.fails("%%distributed nprocs=2 pull=x\nx = 2", ename, fragment)
    kernel.ok("os.environ['TMPDIR'], sys.executable, here = kept; os.chdir(here)")
    assert len(cell.text.splitlines()) <= 2
    assert kernel.value("x") == 1
    kernel.ok("%%distributed nprocs=1\npass")


def test_args_and_env_stay_text(kernel):
    kernel.ok("name = 'a b nprocs=9 # c'")
    kernel.ok("""
        %%distributed nprocs=1 args="--lr 0.1 'two words' ; `id` *" env=A=1=2 env=B={name} pull=seen
        import argparse, os, subprocess, sys
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float)
        child = subprocess.check_output([sys.executable, "-c", "print(6 * 7)"], text=True)
        seen = parser.parse_known_args()[0].lr, sys.argv[1:], os.environ["A"], os.environ["B"], child
    """)
    assert kernel.value("seen") == (
        0.1,
        ["--lr", "0.1", "two words", ";", "`id`", "*"],
        "1=2",
        "a b nprocs=9 # c",
        "42\n",
    )


def test_a_rank_has_the_notebooks_directory_path_and_environment(kernel):
    (kernel.folder / "lib é").mkdir()
    (kernel.folder / "lib é" / "helper.py").write_text("ANSWER = 42")
    kernel.ok("import os, pathlib, sys; sys.path.append('lib é'); os.environb[b'RAW'] = b'\\xff'")
    kernel.ok(
        "%%distributed nprocs=1 pull=seen\n"
        "import helper\n"
        "seen = helper.ANSWER, os.getcwd(), sys.path, os.environb[b'RAW']"
    )
    assert kernel.value("seen") == (42, str(kernel.folder), kernel.value("sys.path"), b"\xff")


def test_the_cell_is_a_module_with_source_and_await(kernel):
    cell = kernel.ok("""
        %%distributed nprocs=1
        import asyncio, inspect, os
        class Thing:
            pass
        async def answer():
            return 42
        result = await asyncio.create_task(answer())
        print(result, inspect.getsource(Thing).split()[1], inspect.getsourcelines(answer)[1])
        print(oct(os.stat(os.path.dirname(os.path.dirname(__file__))).st_mode & 0o777))
    """)
    assert cell.out == "[rank 0] 42 Thing: 5\n[rank 0] 0o700\n"


def test_the_notebooks_own_rank_wins_with_a_notice(kernel):
    kernel.ok("rank = 16")
    cell = kernel.ok("%%distributed nprocs=2\nprint(rank, local_rank)")
    assert cell.lines == ["[rank 0] 16 0", "[rank 1] 16 1"]
    assert len(cell.err.splitlines()) == 1 and "`rank`" in cell.err


def test_the_cell_ends_as_a_script_does(kernel):
    kernel.ok("""
        %%distributed nprocs=1
        import atexit, gzip, sys, threading, time, zipfile
        class Noisy:
            def __del__(self):
                open("destructor", "w").write("ran")
        noisy, plain, packed = Noisy(), open("plain", "w"), gzip.open("packed.gz", "wt")
        archive = zipfile.ZipFile("archive.zip", "w")
        sys.kept = open("kept", "w")
        for file in (plain, packed, sys.kept):
            file.write("ran")
        archive.writestr("inner", "ran")
        atexit.register(lambda: open("atexit", "w").write("ran"))
        threading.Thread(target=lambda: (time.sleep(0.2), open("thread", "w").write("ran"))).start()
        sys.exit(0)
    """)
    assert {(kernel.folder / name).read_text() for name in ("destructor", "plain", "kept", "atexit", "thread")} == {
        "ran"
    }
    kernel.ok(
        "import gzip, zipfile; assert gzip.open('packed.gz').read() == "
        "zipfile.ZipFile('archive.zip').read('inner') == b'ran'"
    )


def test_a_file_left_open_whose_end_cannot_be_written_is_named(xkernel):
    (xkernel.folder / "scores.csv").symlink_to("/dev/full")
    cell = xkernel.ok("%%distributed nprocs=1\nscores = open('scores.csv', 'w')\nprint(0.9, file=scores)")
    assert cell.err.count("scores.csv was left open, and its end could not be written (No space left") == 1, cell.text


def test_a_library_that_refuses_forks_is_fresh_in_every_rank(kernel):
    (kernel.folder / "fussy.py").write_text(
        "import os, threading\nlock, owner = threading.Lock(), None\n"
        "def use():\n    global owner\n    with lock:\n"
        "        owner = owner or os.getpid()\n        return owner == os.getpid()\n"
    )
    kernel.ok("import fussy, threading; fussy.use(); threading.Thread(target=fussy.lock.acquire).start()")
    assert kernel.ok("%%distributed nprocs=2\nprint(fussy.use())").lines == ["[rank 0] True", "[rank 1] True"]


def test_the_same_cell_runs_twenty_times_in_two_kernels_at_once():
    cell = """
        %%distributed nprocs=2 gather=port
        import os, socket, time
        port = int(os.environ["MASTER_PORT"])
        if rank == 0:
            socket.create_server(("127.0.0.1", port)).accept()
        while rank == 1 and socket.socket().connect_ex(("127.0.0.1", port)):
            time.sleep(0.001)
    """
    with Kernel() as first, Kernel() as second:
        for _ in range(20):
            running = [first.start(cell), second.start(cell)]
            assert [one.finish().status for one in running] == ["ok", "ok"], [one.text for one in running]
        assert first.leftovers() == second.leftovers() == []
        assert os.listdir(first.folder) == []


def test_loading_the_extension_again_is_harmless_and_a_takeover_is_said(kernel):
    kernel.ok("%%distributed nprocs=1 group=kept\nx = 1")
    assert kernel.ok("%load_ext xeus_distributed\n%reload_ext xeus_distributed").err == ""
    kernel.ok("get_ipython().register_magic_function(lambda line, cell: None, 'cell', 'distributed')")
    assert "%%distributed belonged to __main__" in kernel.ok("%reload_ext xeus_distributed").err
    assert kernel.ok("%%distributed group=kept\nprint(x)").out == "[rank 0] 1\n"


def test_a_field_that_cannot_be_filled_is_pointed_out_and_the_others_are_filled(kernel):
    kernel.ok("lr = 0.1")
    cell = kernel.ok("""
        %%distributed nprocs=1 pull=seen args="{lr:.2f} run-{epoch} $lr $$lr {{lr}}" env='A={"a": {"b":{lr}}}'
        import os, sys
        seen = [*sys.argv[1:], os.environ["A"]]
    """)
    assert kernel.value("seen") == ["0.10", "run-{epoch}", "0.1", "$lr", "{lr}", '{"a": {"b":0.1}}']
    assert cell.err.count("\n") == 1 and "{epoch} is left as it is" in cell.err


def test_a_rank_leads_a_session_as_under_torchrun(xkernel):
    xkernel.ok("%%distributed nprocs=2\nimport os\nassert os.getsid(0) == os.getpgid(0) == os.getpid()")
