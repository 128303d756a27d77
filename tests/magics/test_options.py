"""An option's value means what was meant, or is refused."""

import pytest

from ..support import jobs
from ..support.kernel import Kernel

SEEN = "import os, sys\nseen = sys.argv[1:], os.environ.get('A')"


@pytest.fixture(scope="module")
def shared_xdistributed(tmp_path_factory):
    with Kernel(environment={"HOME": str(tmp_path_factory.mktemp("home"))}) as kernel:
        yield kernel


def test_words_for_off_make_no_group_job_or_file(xkernel):
    before = set(xkernel.folder.iterdir())
    xkernel.ok("wanted = False\n%distributed config nprocs=1 group=g logs=kept hosts=elsewhere")
    line = "group=off background={wanted} profile=OFF logs=no setup=False hosts=false python=None slurm=off pull=x"
    xkernel.ok(f"%%distributed {line}\nx = rank + 1")
    assert xkernel.value("x") == 1 and set(xkernel.folder.iterdir()) == before
    assert "Group" not in xkernel.ok("%distributed status").out and not jobs.rows(xkernel)
    xkernel.ok("%%distributed hosts=off group=no logs=off into=off pull=no\nno = 5")
    assert xkernel.value("no") == 5


@pytest.mark.parametrize(
    ("line", "fragment"),
    [
        ("group=True", "group=True: this option is no switch"),
        ("profile=on", "profile=FILE"),
        ("pull=off", "pull=none turns the option off"),
        ("logs=runs/{nothing}", "{nothing} cannot be filled in (NameError"),
        ("logs=runs/{id}", "it is a builtin_function_or_method"),
        ("logs={pair}", "it is a tuple"),
        ("group=$NO_SUCH_VARIABLE", "$NO_SUCH_VARIABLE cannot be filled in"),
        ("args={flags}", "{flags} cannot be filled in"),
        ("args='--lr {pair[2]}'", "IndexError"),
        ("env=A={tokn}", "{tokn} cannot be filled in"),
        ("env=A={dict().get('A')}", "it is None"),
        ("restarts={len(pair) / 2}", "whole number"),
    ],
)
def test_a_value_that_would_be_misread_is_refused(xkernel, line, fragment):
    xkernel.ok("pair = 1, 2")
    xkernel.fails(f"%%distributed nprocs=1 {line}\npass", "UsageError", fragment)


def test_a_command_refuses_a_name_that_is_empty_or_unfilled(xkernel):
    xkernel.ok("name = ''")
    xkernel.ok("%%distributed nprocs=1 group=g\npass")
    xkernel.fails("%distributed stop {name}", "UsageError", "empty name")
    xkernel.fails("%distributed export {nme}.py", "UsageError", "{nme} cannot be filled in")
    assert "Group 'g'" in xkernel.ok("%distributed status").out


def test_the_home_is_filled_in_however_it_is_written(xkernel):
    home = xkernel.value("__import__('os').environ['HOME']")
    xkernel.ok("run = 'a'")
    line = "logs=~/runs args='--out ${run} ~/x --to=$HOME/y ${HOME}.z ~key ${{run}} a{1,3}' env=A=~/cache"
    assert xkernel.ok(f"%%distributed nprocs=1 pull=seen {line}\n{SEEN}").err == ""
    arguments = ["--out", "a", f"{home}/x", f"--to={home}/y", f"{home}.z", "~key", "${run}", "a{1,3}"]
    assert xkernel.value("seen") == (arguments, f"{home}/cache")
    xkernel.ok("%distributed export $HOME/one.py\n%distributed export ~/two.py")
    assert xkernel.value(f"sorted(__import__('os').listdir({home!r}))")[-3:] == ["one.py", "runs", "two.py"]
    assert not (xkernel.folder / "~").exists()


@pytest.mark.parametrize(
    ("value", "arguments"),
    [("['--lr', 0.1, 'a b']", ["--lr", "0.1", "a b"]), ("pathlib.Path('a b')", ["a b"]), ("None", [])],
)
def test_python_values_give_their_items(xkernel, value, arguments):
    xkernel.ok(f"import pathlib\nflags, names = {value}, ('seen',)")
    cell = xkernel.ok(f"%%distributed nprocs=2 show={{range(1)}} pull={{names}} push={{[]}} args={{flags}}\n{SEEN}\n1")
    assert xkernel.value("seen")[0] == arguments and "rank 1" not in cell.saved_text


def test_a_backslash_continues_the_options(kernel):
    kernel.ok("%%distributed nprocs=2 \\\n    pull=m \\\n    gather=n\nm = n = rank")
    assert kernel.value("m, n") == (0, [0, 1])
    kernel.fails("# Why.\n%%distributed \\\n  nprocs=1\n1 / 0", "RankError", "line 4")
    assert kernel.ok("%%distributed nprocs=1 # C:\\\nprint('ran')").out == "[rank 0] ran\n"


@pytest.mark.parametrize(
    "below",
    ["pull=m", "pull = m", "  pull=m", "pull=m gather=n", "--pull m", "logs=~/runs", "timeout=5", "lr=1\npull=m,n"],
)
def test_options_below_the_first_line_are_refused(xkernel, below):
    xkernel.ok("m = n = 0")
    xkernel.fails(f"%%distributed nprocs=1\n{below}\nm = n = 1", "UsageError", "looks like options")


def test_code_that_looks_like_an_option_runs(xkernel):
    xkernel.ok("def wait():\n    return timeout\n%distributed config nprocs=1")
    for body in ("lr=0.1", "timeout=5\nprint(timeout)", "timeout=5\nwait()", "timeout = 5", "args=print()"):
        assert xkernel.ok(f"%%distributed\n{body}").err == ""
    assert "sets the variable `timeout`" in xkernel.ok("%%distributed group=g\ntimeout=5").err
    assert xkernel.ok("%%distributed group=g\nprint(timeout)").out == "[rank 0] 5\n"
    xkernel.fails("%%distributed group=g\npull=timeout", "UsageError", "looks like options")


@pytest.mark.parametrize("name", ["off", "False"])
def test_a_job_that_is_stored_under_a_word_for_off_still_opens(xkernel, name):
    xkernel.ok("%%distributed nprocs=1 background=j pull=x\nx = 7")
    jobs.wait_for_state(xkernel, "j", "done")
    jobs.folder_of(xkernel, "j").rename(jobs.folder_of(xkernel, name))
    xkernel.ok(f"%distributed attach {name}\n%distributed forget {name}")
    assert xkernel.value("x") == 7 and not jobs.rows(xkernel)
