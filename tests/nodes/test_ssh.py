"""What is particular to ssh, and what all launchers share but needs only one: modules, packages and passing data on."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from ..support.clusters import Ssh
from ..support.kernel import WITH_500_MB, wait_until
from ..support.network import Network

MIB = 1 << 20
ALL = "%%distributed hosts=alpha,beta,gamma,delta gather=seen\nseen = zlib.crc32(data)"


@pytest.fixture(scope="module")
def network():
    with Network(("alpha", "beta", "gamma", "delta")) as network:
        network.ssh = Ssh(network)
        yield network


@pytest.fixture
def kernel(network):
    with network.ssh.kernel() as kernel:
        kernel.ok("%distributed config hosts=alpha,beta nprocs=1\nimport os, random, sys, zlib")
        yield kernel
        kernel.ok("%distributed stop")
        wait_until(lambda: not network.leftovers() and not kernel.leftovers(), 30)


def sent_during(network, work):
    before = network.notebook.bytes_sent()
    return work(), (network.notebook.bytes_sent() - before) / MIB


def test_nothing_is_asked_or_trusted_and_a_host_is_only_a_name(kernel, network):
    known = (network.root / "known_hosts").read_text()
    kernel.fails("%%distributed hosts=10.77.0.2\npass", "RankError", "Host key verification failed", "without a prompt")
    kernel.fails("%%distributed hosts=alpha,nowhere\npass", "RankError", "cannot log in to nowhere", "resolve")
    assert (network.root / "known_hosts").read_text() == known
    for hosts in ("-oProxyCommand=id", "'a;id'", "'a b'", "me@-x", "'`id`'", "alpha,,beta"):
        kernel.fails(f"%%distributed hosts={hosts}\npass", "UsageError", "is not a host")
    kernel.fails("%%distributed python=\"x'; touch made '\"\npass", "RankError", "cannot run x'; touch made '")
    assert not network.nodes[0].path("/root/made").exists()


def test_the_self_test_and_a_flood_go_through_ssh(kernel):
    assert "The check passed" in kernel.ok("%distributed check gpus=none").out
    cell = kernel.ok("%%distributed throttle=off\nfor line in range(100_000):\n    print(line)")
    assert len(cell.lines) == 200_000


def test_packages_are_compared_before_any_rank_runs(kernel, network):
    def installed(name, version):
        metadata = f"Name: {name}\nVersion: {version}\n"
        return {f"{name}/__init__.py": f"VERSION = {version!r}", f"{name}-{version}.dist-info/METADATA": metadata}

    for file, text in (installed("older", "2.0") | installed("absent", "1.0")).items():
        (path := kernel.folder / "site-packages" / file).parent.mkdir(exist_ok=True, parents=True)
        path.write_text(text)
    python = network.make_python("their env", installed("older", "1.5"))
    (kernel.folder / "helper.py").write_text("import absent")
    kernel.ok(f"sys.path.append(os.path.abspath('site-packages'))\n%distributed config group=g python='{python}'")
    cell = kernel.ok("%%distributed pull=seen\nimport older\nseen = older.VERSION, sys.executable")
    assert "on nodes alpha, beta: older is 1.5, and 2.0 in the notebook" in cell.err
    assert kernel.value("seen") == ("1.5", str(python))
    kernel.ok("fresh = 7")
    cell = kernel.fails("%%distributed\nprint(fresh)\nimport helper", "RankError", "absent is not installed", "has 1.0")
    assert cell.out == ""
    cell = kernel.ok("%%distributed\ntry:\n    import absent\nexcept ImportError:\n    print(fresh, seen[0])")
    assert cell.lines == ["[rank 0] 7 1.5", "[rank 1] 7 1.5"] and "absent is not installed" in cell.err


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"a.pth": "import platform; platform.python_version = lambda: '3.99.0'"}, "is Python 3.99.0"),
        ({"xeus_distributed/__init__.py": ""}, "has an older xeus-distributed"),
    ],
)
def test_a_node_with_another_python_or_version_is_named(kernel, network, files, problem):
    python = network.make_python(str(abs(hash(problem))), files)
    kernel.fails(f"%%distributed python={python}\nprint('ran')", "RankError", problem, "python=")


def test_modules_go_once_for_each_content_and_an_edit_counts(kernel, network):
    (package := kernel.folder / "project").mkdir()
    (kernel.folder / "loose").mkdir()
    (kernel.folder / "loose" / "part.py").write_text("VALUE = 1")
    (package / "__init__.py").write_text("def value():\n    from loose import part\n    return part.VALUE")
    (package / "table.bin").write_bytes(bytes(range(256)) * 4096)
    (package / "weights.bin").write_bytes(bytes(2 * MIB))
    (package / ".env").write_text("secret")
    code = "%%distributed {} pull=seen\nimport project\nseen = project.value(), sorted(os.listdir(project.__path__[0]))"
    cell, sent = sent_during(network, lambda: kernel.ok(code.format("group=g")))
    assert 2 < sent < 3 and "came without its large files, such as weights.bin" in cell.err
    value, files = kernel.value("seen")
    assert (value, set(files) - {"__pycache__"}) == (1, {"__init__.py", "table.bin"})
    (kernel.folder / "loose" / "part.py").write_text("VALUE = 2")
    assert sent_during(network, lambda: kernel.ok(code.format("group=g")))[1] < 0.1 and kernel.value("seen[0]") == 1
    kernel.ok(code.format(""))
    assert kernel.value("seen[0]") == 2
    (package / "huge.py").write_bytes(b"#" * 33 * MIB)
    kernel.fails(code.format(""), "RankError", "your module project is not there or differs", "32 MiB")


@pytest.mark.parametrize("was_copied", [False, True])
def test_a_group_follows_autoreload_in_what_only_its_ranks_use(kernel, network, was_copied):
    folders = [kernel.folder, *(node.path(kernel.folder) for node in network.nodes[:2] if was_copied)]
    for folder in folders:
        (folder / "edited").mkdir(parents=True)
        (folder / "edited" / "__init__.py").write_text("")
        (folder / "edited" / "part.py").write_text("def value():\n    return 1, __file__")
    kernel.ok("%load_ext autoreload\n%autoreload 2\nimport edited.part")
    cell = kernel.ok("%%distributed group=g\nfrom edited.part import value\nassert value()[0] == 1")
    assert ("beside its __file__ is kept" in cell.err) != was_copied
    (kernel.folder / "edited" / "part.py").write_text("def value():\n    return 2, None")
    kernel.ok("os.utime('edited/part.py', (0, 2e9))")
    kernel.ok("%%distributed group=g\nassert value()[0] == 2")


def test_a_stale_copy_of_a_module_that_is_too_large_to_go_is_refused(kernel, network):
    for folder, start in ((kernel.folder, b"new"), (network.nodes[0].path(kernel.folder), b"old")):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "huge.py").write_bytes(b"#" + start + b" " * 33 * MIB)
    kernel.fails("%%distributed hosts=alpha\nimport huge", "RankError", "is not there or differs")


@pytest.mark.example
def test_the_tutorial_runs_as_it_is_written(network):
    text = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text().replace("gpu1,gpu2", "alpha,beta")
    with network.ssh.kernel() as kernel:
        for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            kernel.fails(code, "RankError", "NameError") if "acuracy" in code else kernel.ok(code)
        assert kernel.value("accuracy(model)") > 0.95 and len(kernel.rank_pids()) == 4


def test_a_shared_folder_is_used_as_it_is(network):
    with network.ssh.kernel(shares_disk=True) as kernel:
        (kernel.folder / "mine.py").write_text("")
        cell = kernel.ok(
            "%%distributed hosts=alpha nprocs=1 pull=seen\nimport mine, os\nseen = mine.__file__, os.getcwd()"
        )
        assert cell.err == "" and kernel.value("seen") == (str(kernel.folder / "mine.py"), str(kernel.folder))


@pytest.mark.slow
def test_nodes_pass_data_on_and_one_that_cannot_be_reached_gets_its_own_copy(kernel, network):
    kernel.ok("data = random.randbytes(16 << 20)")
    assert 16 < sent_during(network, lambda: kernel.ok(ALL))[1] < 20
    assert kernel.value("seen == [zlib.crc32(data)] * 4")
    with network.nodes[2].dropping(f"ip saddr {network.nodes[1].address}"):
        cell, sent = sent_during(network, lambda: kernel.ok(ALL))
    assert 32 < sent < 40 and "node beta cannot pass data on to gamma" in cell.err
    assert kernel.value("seen == [zlib.crc32(data)] * 4")


@pytest.mark.slow
def test_data_arrives_whole_when_a_link_between_nodes_breaks_on_the_way(kernel, network):
    _, beta, gamma, _ = network.nodes
    kernel.ok("data = random.randbytes(16 << 20)")
    with beta.limited_to("20mbit"):
        before, cell = beta.bytes_sent(), kernel.start(ALL)
        wait_until(lambda: beta.bytes_sent() - before > 3 * MIB, 30)
        with gamma.dropping(f"ip saddr {beta.address}"):
            assert cell.finish().status == "ok" and "cannot pass data on" in cell.err, cell.text
    assert kernel.value("seen == [zlib.crc32(data)] * 4") and any(
        "sending 16" in one["text/plain"] for one in cell.panels
    )


def test_a_stop_while_data_is_on_its_way_keeps_the_group(kernel, network):
    kernel.ok("%%distributed group=g\nkept = rank")
    kernel.ok("data = random.randbytes(16 << 20)")
    with network.notebook.limited_to("40mbit"):
        cell = kernel.start("%%distributed group=g\nprint(len(data))").until_shown("sending")
        kernel.interrupt()
        assert cell.finish().ename == "KeyboardInterrupt"
    assert kernel.ok("%%distributed group=g\nprint(kept, len(data) >> 20)").lines == ["[rank 0] 0 16", "[rank 1] 1 16"]


@pytest.mark.slow
def test_data_that_a_node_has_no_room_for_costs_only_its_cell(kernel, network):
    python = network.root / "python with little memory"
    python.write_text(f'#!/bin/sh\nexec {shlex.join([*WITH_500_MB, sys.executable])} "$@"\n')
    python.chmod(0o755)
    kernel.ok("import time, xeus_distributed\nbig = bytes(600_000_000)")
    steps = "while True:\n    time.sleep(0.01)\n    xeus_distributed.report()"
    kernel.ok(f"%%distributed hosts=alpha background=j python='{python}'\n{steps}")
    kernel.fails("%%distributed into=j push=big\npass", "RankError", "node alpha cannot take the cell's data")
    assert kernel.ok("%%distributed into=j\nprint('alive')").lines == ["[rank 0] alive"]
    kernel.ok("%distributed stop j")
