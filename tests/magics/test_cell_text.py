"""A cell as people type it: IPython's syntax, what stands above the magic, and tools that look at its file."""

import ast
import cProfile
import pstats

import pytest

from xeus_distributed.transfer.names import analyse

D = "%%distributed nprocs=2 show=0"


def test_ipythons_syntax_works_and_leaves_no_shell_behind(kernel):
    kernel.ok("word, size = 'a b', 3\ndef shout():\n    !echo {word}!")
    cell = kernel.ok(f"""
        {D} pull=double
        import os, sys

        %matplotlib inline
        !echo {{word}} $rank
        lines = !echo 1; echo 2
        %env MINE=set
        %time double = 2 * size
        %timeit -n1 -r1 size + 1
        print(lines, os.environ["MINE"], hasattr(sys, "ps1"), __import__("IPython").get_ipython())
    """)
    for fragment in ("a b 0\n", "Wall time", "per loop", "['1', '2'] set False None"):
        assert fragment in cell.out, cell.text
    assert cell.err == ""
    assert kernel.value("double") == 6 and kernel.ok(f"{D}\nshout()").out == "[rank 0] a b!\n"
    kernel.fails(f"{D}\n# first\n\n!true\n1 / 0", "RankError", "line 5")
    kernel.fails(f"{D}\n%nothing", "RankError", "`%nothing` not found")
    kernel.fails("%distributed export script.py", "UsageError", "IPython's syntax", "line 2")
    assert not list(kernel.folder.iterdir())


def test_a_cell_magic_on_the_second_line(kernel):
    cell = kernel.ok(f"{D} pull=x\n%%time\nimport sys\nx = 'IPython' in sys.modules\n7")
    assert "Wall time" in cell.out and "7" in cell.saved_text and kernel.value("x") is False
    kernel.fails(f"{D}\n%%time\n\n1 / 0", "RankError", "line 4")
    assert kernel.ok(f"{D}\n%%sh\necho $RANK").out == "[rank 0] 0\n"


@pytest.mark.parametrize("above", ["# Train.\n", '"""Train\n%%distributed now."""\n', "\n# a\r\n'''b'''\n\n"])
def test_a_comment_or_docstring_may_stand_above_the_magic(kernel, above):
    line = above.lstrip("\n").count("\n") + 2
    kernel.fails(f"{above}{D}\n1 / 0", "RankError", f"line {line},")
    assert kernel.ok(f"text = '''\n{D}\n'''\nprint(len(text))").out == f"{len(D) + 2}\n"


def test_options_mean_what_was_meant(kernel):
    kernel.ok("p, everything, nothing = 'my dir', '-a 1', None")
    show = "import sys; print(sys.argv[1:])"
    assert kernel.ok(f'{D} args="--out {{p}} --in=$p"\n{show}').out == "[rank 0] ['--out', 'my dir', '--in=my dir']\n"
    assert kernel.ok(f"{D} args={{everything}} group={{nothing}}\n{show}").out == "[rank 0] ['-a', '1']\n"
    assert "None" not in kernel.ok("%distributed status").out
    kernel.ok("%%distributed nprocs=2 each=range(1, 3) as=µ gather=µ\npass")
    assert kernel.value("µ") == [1, 2]
    kernel.ok("%%distributed nprocs=3 group=g ranks=-1 pull=last\nlast = rank")
    assert kernel.value("last") == 2
    kernel.fails("%%distributed group=g ranks=-4\npass", "UsageError", "rank -4")
    kernel.fails("%%distributed nprocs=1 each=range( as=x\npass", "UsageError", "each=range(", "SyntaxError")
    assert "grace=SECONDS" in kernel.ok("%%distributed --help\n1 / 0").out
    assert "recover" in kernel.ok("%distributed -h").out


def test_a_hint_is_true(kernel):
    kernel.ok("%%distributed nprocs=2 group=g\nmine = 1\nif rank: partly = 1")
    assert "[distributed]" not in kernel.fails("%%distributed group=g\npartly", "RankError").err
    assert "add group=g" in kernel.fails("%%distributed nprocs=1\nmine", "RankError").err
    assert "add group" not in kernel.fails("mine", "NameError", "pull=mine").err
    kernel.fails("%%distributed nprocs=1 pull=early,late\nearly = 1\n1 / 0\nlate = 2", "RankError")
    assert "pull=" not in kernel.fails("early", "NameError", "recover early").err
    assert "pull=" not in kernel.fails("late", "NameError", "did not succeed").err


def test_a_long_chain_of_functions_is_analysed_in_linear_work():
    def calls(count):
        chain = "".join(f"def f{count}_{n + 1}(): return f{count}_{n}()\n" for n in range(count))
        tree = ast.parse(f"{chain}f{count}_{count}()")
        with cProfile.Profile() as profile:
            assert f"f{count}_0" in analyse(tree).required
        return pstats.Stats(profile).total_calls

    assert calls(1000) < 11 * calls(100)


def test_the_cells_file_is_beside_the_notebook_and_can_still_be_read(own_kernel):
    (own_kernel.folder / "conf").mkdir()
    (own_kernel.folder / "conf" / "main.yaml").write_text("lr: 3")
    cell = own_kernel.ok(f"""
        {D} args="hydra.run.dir=. hydra.output_subdir=null hydra/job_logging=none"
        import hydra, pathlib
        @hydra.main(config_path="conf", config_name="main", version_base=None)
        def main(config):
            print(config.lr, (pathlib.Path(__file__).parent / "conf").is_dir())
        main()
        assert "def main" in open(__file__).read() and "def main" in pathlib.Path(__file__).resolve().read_text()
    """)
    assert cell.out == "[rank 0] 3 True\n" and [one.name for one in own_kernel.folder.iterdir()] == ["conf"]


CACHES = """
    import datasets, joblib, numba
    def double(row):
        print("mapping")
        return {"b": 2 * row["a"]}
    datasets.load_from_disk("rows").map(double)
    @joblib.Memory("joblib", verbose=0).cache
    def slow():
        print("computing")
    slow()
    @numba.njit(cache=True)
    def add(x):
        return x + 1
    assert add(1) == 2
"""


@pytest.mark.slow
@pytest.mark.parametrize("first_line", ["", "%%distributed nprocs=1 standby=off"], ids=["plain", "distributed"])
def test_caches_hit_when_a_cell_runs_again_with_another_comment(own_kernel, first_line):
    own_kernel.ok("import datasets; datasets.Dataset.from_dict({'a': [1]}).save_to_disk('rows')")
    first, second = (own_kernel.ok(f"    {first_line}{CACHES}    # run {run}").out for run in (1, 2))
    assert "mapping" in first and "computing" in first and "mapping" not in second
    assert "computing" not in own_kernel.ok(f"    {first_line}{CACHES}    # run 2").out
