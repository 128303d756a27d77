"""The stored format: an old job opens, and damage, a full disk and a flood cost no more than they must."""

import json
import random
import re
import shutil
import stat
from pathlib import Path

import pytest

from ..support import jobs
from ..support.jobs import WAIT_FOR, folder_of, rows, terminal, wait_for_state
from ..support.kernel import Kernel, wait_until
from ..support.small_disk import SmallDisk

STORED = Path(__file__).parents[1] / "stored_jobs" / "format_1"


@pytest.fixture
def stored(xkernel):
    store = xkernel.state / "xeus-distributed"
    shutil.copytree(STORED, store, dirs_exist_ok=True)
    return store


def test_jobs_of_the_first_format_open(xkernel, stored):
    states = {name: row.split()[1] for name, row in rows(xkernel).items()}
    assert states == {"train": "done", "sweep": "failed", "objects": "done"}
    cell = xkernel.ok("%distributed attach train")
    assert cell.lines == ["[rank 0] attempt 0", "[rank 0] attempt 1", "[rank 1] attempt 0", "[rank 1] attempt 1"]
    assert "ValueError: first attempt" in cell.err and "[rank 0] 'shown'" in cell.saved_text
    assert xkernel.value("model.describe(), model.weights.tolist(), model.counts.tolist(), losses") == (
        "6 x",
        [0, 1, 2],
        [1, 1],
        [0.5, 1.5],
    )
    xkernel.fails("%distributed attach sweep", "RankError", "ZeroDivisionError")
    assert xkernel.value("inverse[0], inverse[1].rank, inverse[2]") == (1, 1, 0.5)
    xkernel.ok("%distributed recover\nassert inverse[1] == 'not yet'")


def test_stored_objects_of_many_kinds_work_as_they_did(xkernel, stored):
    """The pickles name our functions by the modules that had them in the first release."""
    xkernel.ok("%distributed attach objects\nimport os, torch")
    expected = {
        "model.weight.tolist(), model.weight.grad.tolist()": ([[0.5, -1]], [[1, 4]]),
        "model(torch.ones(2)).item()": 99.5,
        "optimizer.state[model.weight]['momentum_buffer'].tolist()": [[1, 4]],
        "scheduler.optimizer is optimizer, scheduler.get_last_lr()": (True, [0.25]),
        "tensors['small'].tolist(), tensors['large'][-1].item()": ([0, 1, 2], 1099),
        "tensors['sparse'].to_dense().tolist()": [[1, 0], [0, 1]],
        "type(arrays['tagged']).__name__, arrays['tagged'].unit": ("Tagged", "m"),
        "others['stage'].name, repr(others['config']), type(others['config'])().sizes": (
            "TRAIN",
            "Config(sizes=[4])",
            [],
        ),
        "str(others['error']), others['error'].step": ("nan at 7", 7),
        "others['triple'](2), others['square'](3), others['square'].cache_info().maxsize": (6, 9, 7),
        "others['kind'](1), others['kind'](''), str(others['alias'].__value__)": ("int", "other", "list[int]"),
        "vars(others['parser'].parse_args([]))": {"epochs": 3},
        "others['missing'][0] is others['missing'][1], others['environ'] is os.environ": (True, True),
    }
    assert {code: xkernel.value(code) for code in expected} == expected
    # What shared memory still does, and training goes on from where it stopped.
    xkernel.ok("tensors['shared'] += 10\noptimizer.step()")
    assert xkernel.value("arrays['odd'].tolist(), tensors['turned'].tolist()") == ([11, 13, 15], [[0.125], [-2.5]])


def test_runs_of_the_second_format_open(xkernel):
    shutil.copytree(STORED.with_name("format_2"), xkernel.state / "xeus-distributed", dirs_exist_ok=True)
    xkernel.ok("import xeus_distributed\nshards, whole = xeus_distributed.runs()[-2:]")
    assert xkernel.value("whole.state, whole.inputs, whole.metrics[-1]['loss']") == ("failed", {"rate": "0.5"}, 0.25)
    for run in ("whole", "shards"):
        said = xkernel.ok(f"model = optimizer = None\n%distributed recover run={{{run}.name}}").out
        assert "at step 2" in said and xkernel.value("model.weight.tolist()") == [[-1.25, -1.25]] * 3
        assert xkernel.value("optimizer.state[model.weight]['momentum_buffer'].tolist()") == [[1.5, 1.5]] * 3
    assert xkernel.value("table.sum().item(), len(table)") == (70_000, 70_000)
    assert "fully_shard" in xkernel.ok("%distributed show {whole.name} {shards.name}").saved_text


def test_every_kind_of_run_of_the_second_format_opens_whole(xkernel):
    shutil.copytree(STORED.with_name("format_2"), xkernel.state / "xeus-distributed", dirs_exist_ok=True)
    listing = {row.split()[0][-4:]: row for row in xkernel.ok("%distributed runs").saved_text.splitlines()}
    assert "model, optimizer, scheduler at step 2" in listing["3a4f"] and "a map's batches" in listing["0247"]

    def recover(run):
        return xkernel.ok(f"model = optimizer = None\n%distributed recover run={listing[run].split()[0]}").out

    for run in ("3a4f", "e02c"):
        assert "at step 2" in recover(run) and xkernel.value("model.weight.tolist()") == [[-1.25, -1.25]] * 3
        assert xkernel.value("optimizer.state[model.weight]['momentum_buffer'].tolist()") == [[1.5, 1.5]] * 3
    assert xkernel.value("scheduler.step_size") == 5
    steps = int(re.search(r"autosaved it at step (\d+)", recover("80c5"))[1])
    assert xkernel.value("model.weight[0, 0].item()") == pytest.approx(-(steps - 1 + 0.5**steps))
    recover("f563")
    assert xkernel.value("inverse, [one.weight[0, 0].item() for one in model]") == ([1, None, 0.5], [-0.5, 0, -1.25])


def test_a_failed_map_of_the_second_format_resumes(xkernel):
    shutil.rmtree(xkernel.state / "xeus-distributed", ignore_errors=True)
    run = "20261231-155644-0247"
    shutil.copytree(STORED.with_name("format_2") / run, xkernel.state / "xeus-distributed" / run)
    xkernel.ok("import xeus_distributed\ndef double(number): return -number")
    cell = "%%distributed nprocs=1 pull=doubled\ndoubled = xeus_distributed.map(double, range(8), resume={!r})"
    assert f'resume="{run}"' in xkernel.ok(cell.format(True)).err
    xkernel.ok(cell.format(run))
    assert xkernel.value("doubled") == [0, 2, 4, 6, 8, 10, -6, -7]


def test_a_new_parcel_names_only_one_module_of_ours(xkernel):
    xkernel.ok("""
        %%distributed nprocs=1 background=new pull=things
        import enum, functools, numpy, torch
        class Stage(enum.Enum): TRAIN = 1
        model, f = torch.nn.Linear(2, 2), lambda: 1
        things = model, torch.optim.Adam(model.parameters()), Stage.TRAIN, numpy.ones(9)[::2], functools.cache(f)
    """)
    xkernel.ok("%distributed attach new")
    stored = b"".join(path.read_bytes() for path in folder_of(xkernel, "new").rglob("blobs/*"))
    assert set(re.findall(rb"xeus_distributed[\w.]*", stored)) == {b"xeus_distributed.transfer.stored_names"}


def test_any_damage_is_named_and_never_gives_a_wrong_result_or_harms_another_job(xkernel, stored):
    chance = random.Random(0)
    files = sorted(path for path in (stored / "train").iterdir() if path.name != "lock" and "earlier" not in path.name)
    assert len(files) >= 5
    for path in files:
        whole = path.read_bytes()
        places = [chance.randrange(len(whole) - 1) for _ in range(4)]
        changed = [whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :] for at in places]
        for damaged in [b"", whole[: places[0]], whole[:-2], *changed]:
            path.write_bytes(damaged)
            cell = xkernel.run("losses = None\n%distributed attach train")
            assert "damaged" in cell.text, (path.name, cell.text)
            assert xkernel.value("losses") in (None, [0.5, 1.5]) and " failed " in rows(xkernel)["sweep"]
        path.write_bytes(whole)


def test_damaged_output_leaves_the_results_and_a_damaged_job_can_be_forgotten(xkernel, stored):
    (stored / "train" / "events-000000").write_text("garbage\n")
    assert "damaged" in xkernel.ok("%distributed attach train\nassert losses == [0.5, 1.5]").err
    assert terminal(xkernel.state, "logs", "train").returncode == 1
    (stored / "train" / "job.json").unlink()
    assert "unreadable" in rows(xkernel)["train"]
    xkernel.fails("%%distributed nprocs=1 background=train\n1", "UsageError", "is damaged", "forget train")
    xkernel.ok("%distributed forget train")


def test_a_newer_format_is_refused_and_left_alone(xkernel, stored):
    facts = stored / "train" / "job.json"
    facts.write_text(json.dumps({"format": 4, "all": "different"}))
    for code in (
        "%distributed attach train",
        "%%distributed nprocs=1 background=train\n1",
        "%%distributed into=train\n1",
    ):
        xkernel.fails(code, "UsageError", "newer xeus-distributed (format 4")
    assert "newer" in rows(xkernel)["train"] and "different" in facts.read_text()


def test_code_for_another_python_is_not_run(xkernel, stored):
    xkernel.ok(
        "from xeus_distributed.transfer import stored_code\nreal, stored_code.PYTHON = stored_code.PYTHON, '3.99'"
    )
    xkernel.fails("%distributed attach train", "RankError", "code for Python 3.12")
    xkernel.ok("stored_code.PYTHON = real")
    assert "results wait" in rows(xkernel)["train"]


def test_after_a_reboot_a_job_is_lost_with_its_output(xkernel, stored):
    for path in [stored / "train" / "outcome", *(stored / "train").glob("parcel.*")]:
        path.unlink()
    assert " lost " in rows(xkernel)["train"]
    assert xkernel.fails("%distributed attach train", "RankError", "is lost").out.count("attempt") == 4
    # Another machine's lock may not show here, so there a recent sign of life counts.
    (stored / "train" / "lock").write_text("elsewhere")
    assert " running " in rows(xkernel)["train"]
    xkernel.fails("%distributed stop train", "UsageError", "can be reached only from there")
    (stored / "train" / "lock").unlink()


def test_the_files_are_private_whatever_the_umask():
    # The shared kernel's store has the fixtures that other tests copied in, with the checkout's modes.
    with Kernel() as kernel:
        kernel.ok("import os\nos.umask(0)")
        kernel.ok("%%distributed nprocs=1 background=private pull=x\nx = 1")
        kernel.ok("%distributed attach private")
        paths = [kernel.state / "xeus-distributed", *(kernel.state / "xeus-distributed").rglob("*")]
        assert len(paths) > 8 and {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}


def test_a_full_disk_keeps_output_and_results_in_memory_until_there_is_room():
    with SmallDisk() as disk, Kernel(**disk.for_kernel) as kernel:
        kernel.ok(WAIT_FOR)
        job = """
            %%distributed nprocs=2 background={} pull=data
            wait_for("go")
            print("x" * 9000)
            wait_for("end")
            data = b"1" * 1_000_000
        """
        kernel.ok(job.format("kept"))
        kernel.ok(job.format("dropped"))
        disk.fill()
        kernel.fails(job.format("late"), "UsageError", "No space left on device")
        (kernel.folder / "go").touch()
        attached = kernel.start("%distributed attach kept").until_shown("x" * 9000, 2)
        (kernel.folder / "end").touch()
        assert attached.finish().status == "ok" and "kept in memory" in attached.err, attached.text
        assert kernel.value("data == b'1' * 1_000_000") and "only in memory" in wait_for_state(
            kernel, "dropped", "done"
        )
        kernel.fails(job.format("dropped"), "UsageError", "only in memory")
        kernel.ok("%distributed forget dropped\ndel data")
        disk.make_room()
        wait_until(lambda: not jobs.supervisors(kernel), 60)
        again = kernel.ok("%distributed attach kept\nassert len(data) == 1_000_000")
        assert again.err == "" and again.out.count("x" * 9000) == 2


def test_endless_output_stays_under_the_cap_and_keeps_its_start_and_end(xkernel):
    xkernel.ok("""
        %%distributed nprocs=1 background=flood restarts=1
        import os
        print("first")
        for _ in range(6000 if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" else 400):
            os.write(1, b"x" * 49_999 + b"\\n")
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1", "the cause"
        print("last")
    """)
    wait_for_state(xkernel, "flood", "done")
    assert 240 << 20 < sum(path.stat().st_size for path in folder_of(xkernel, "flood").glob("events-*")) <= 256 << 20
    cell = xkernel.ok("%distributed attach flood")
    assert cell.out.startswith("[rank 0] first\n") and cell.out.endswith("[rank 0] last\n")
    assert cell.err.count("some output is missing") == 1 and "AssertionError: the cause" in cell.err
