"""Which save comes back, when one is made, and which may be deleted."""

import os
import re
import shutil

import pytest

from ..support import training
from ..support.jobs import WAIT_FOR
from ..support.kernel import FORGET_NAMES, MOCKS, Kernel, wait_until
from ..support.small_disk import SmallDisk
from .test_whole_training import COMMON, ONE, PLAIN, SGD, D

pytestmark = pytest.mark.recovery


@pytest.fixture
def kernel(shared_xdistributed):
    shutil.rmtree(store_of(shared_xdistributed), ignore_errors=True)
    shared_xdistributed.ok(FORGET_NAMES)
    shared_xdistributed.ok(COMMON + WAIT_FOR)
    return shared_xdistributed


@pytest.fixture(scope="module")
def small():
    with SmallDisk() as disk, Kernel(**disk.for_kernel) as kernel:
        kernel.disk = disk
        yield kernel


@pytest.fixture
def cramped(small):
    """Its store is on a disk of 16 MiB."""
    for path in small.disk.root.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    small.ok(FORGET_NAMES)
    small.ok(COMMON)
    return small


def store_of(kernel):
    return kernel.state / "xeus-distributed"


def steps_in(*texts):
    return {int(step) for text in texts for step in re.findall(r"at step (\d+)", text)}


FOLDS = f"""
    {D} init=gloo pull=scores
    scores = []
    def fold(number):
        model = nn.Linear(2, 1 + number); {SGD}
        step(model, opt)
        time.sleep(0 if number else 10)
        torch.distributed.barrier()
        if number: {{}}
        return number
    for number in range(3): scores.append(fold(number))
"""


def test_the_latest_step_wins_whichever_rank_saved_it(kernel):
    cell = kernel.fails(FOLDS.format("torch.distributed.barrier() if rank else os.kill(os.getpid(), 9)"), "RankError")
    listing, said = kernel.ok("%distributed runs").saved_text, kernel.ok("%distributed recover").out
    assert steps_in(cell.text, listing, said) == {2}
    assert kernel.value("model.out_features, scores") == (2, [0])
    kernel.ok("%distributed recover step=1\nassert model.out_features == 1")


def test_a_folds_save_has_the_pulled_names_of_its_moment():
    with Kernel() as kernel:
        kernel.ok(COMMON)
        kernel.start(FOLDS.format("print('ready'); time.sleep(600)")).until_shown("ready", 2)
        training.strike(kernel, "kill all")
        kernel.restart()
        kernel.ok("%distributed recover\nassert (model.out_features, scores) == (1, [0])")


def test_a_run_that_trained_nothing_hides_none_that_did(kernel):
    kernel.ok(f"model = nn.Linear(2, 1); {PLAIN}")
    kernel.fails(f"{D}\n{SGD}; step(model, opt)\n1 / 0", "RankError")
    untrained = f"{D} pull=model\nmodel.train()\n1 / 0"
    kernel.fails(untrained, "RankError", "did not train `model`", "at step 1")
    kernel.ok("%distributed recover\nassert same(model, plain)")
    kernel.ok("step(model, opt); further = copy.deepcopy(model)")
    kernel.fails(untrained, "RankError")
    kernel.ok("%distributed recover\nassert same(model, further)")


def test_a_model_that_a_split_cell_saved_untrained_hides_no_trained_one(kernel):
    kernel.ok(f"model, other = nn.Linear(2, 1), nn.Linear(2, 1); {PLAIN}")
    kernel.fails(f"{D}\n{SGD}; step(model, opt)\n1 / 0", "RankError")
    loop = "for _ in range(3): time.sleep(0.1); step(other, of_other)"
    kernel.ok(f"%%distributed split=on autosave=0.001\nof_other = torch.optim.SGD(other.parameters(), 0.1)\n{loop}")
    assert "did not train `model`" in kernel.ok("%distributed recover\nassert not same(model, plain)").out
    kernel.ok("%distributed recover model\nassert same(model, plain)")


def test_a_groups_short_cells_add_up_to_a_save(kernel):
    kernel.ok(f"model = nn.Linear(2, 1); {SGD}")
    said = [kernel.ok(f"{D} group=g\nstep(model, opt); time.sleep(3.5)").err for _ in range(3)]
    assert "saved `model`" in said[2]
    kernel.ok("%distributed stop g\nplain, own = copy.deepcopy((model, opt))\nfor _ in range(3): step(plain, own)")
    kernel.ok("%distributed recover\nassert same(model, plain)")


@pytest.mark.parametrize(
    ("options", "rest"),
    [
        ("autosave=0.01", "print('ready'); time.sleep(600)"),
        (
            "autosave=0.01",
            "while True: model.weight.data += 1; model.bias.data += 1; "
            "xeus_distributed.report(loss=1); time.sleep(0.01)",
        ),
        ("autosave=off", "time.sleep(600)"),
    ],
    ids=["evaluation", "updates by hand", "the end of a Slurm job"],
)
def test_an_autosave_comes_without_a_further_step(options, rest):
    with Kernel() as kernel:
        kernel.ok(f"{COMMON}import xeus_distributed\nmodel = nn.Linear(2, 1); {SGD}; {PLAIN}")
        job = "os.environ['SLURM_JOB_END_TIME'] = str(int(time.time()) + 6)" if "off" in options else ""
        kernel.start(f"{D} {options}\n{job}\nstep(model, opt)\n{rest}")
        training.wait_for_an_autosave(kernel)
        training.strike(kernel, "kill all")
        kernel.restart()
        kernel.ok(f"{COMMON}model = nn.Linear(2, 1); {PLAIN}")
        assert "autosaved it at step 1" in kernel.ok("%distributed recover").out
        moved = kernel.value("(model.weight - plain.weight)[0, 0].item(), (model.bias - plain.bias).item()")
        assert moved[0] == pytest.approx(moved[1], abs=0.01) and (moved[0] > 0) == ("while" in rest)


def test_a_later_job_comes_before_an_older_cell_also_after_its_name_was_used_again(kernel):
    kernel.ok(f"model = nn.Linear(2, 1); {SGD}")
    kernel.fails(f"{ONE}\nstep(model, opt); 1 / 0", "RankError")
    kernel.ok("%distributed recover")
    job = f"{ONE} background=job pull=model\n"
    kernel.ok(f"{job}for _ in range(3): step(model, opt)\nopen('trained', 'w').close(); time.sleep(600)")
    wait_until((kernel.folder / "trained").exists)
    kernel.ok("%distributed stop job")
    assert steps_in(kernel.ok("%distributed recover").out) == {3}
    kernel.ok(f"{job}for _ in range(5): step(model, opt)\n1 / 0")
    kernel.fails("%distributed attach job", "RankError")
    kernel.ok(f"{job}step(modle, opt)")
    assert "from the job 'job.1', at step 5" in kernel.fails("%distributed attach job", "RankError").text
    assert steps_in(kernel.ok("%distributed recover").out) == {5}


def test_what_only_a_killed_rank_changed_comes_from_its_autosave(kernel):
    cell = kernel.start(f"""
        {D} init=gloo autosave=0.005
        model, best, history = nn.Linear(2, 1), None, []; {SGD}
        step(model, opt)
        if rank == 0: best = copy.deepcopy(model.state_dict()); history.append(1)
        while not os.path.exists("strike"): step(model, opt); time.sleep(0.01)
        if rank == 0: os.kill(os.getpid(), 9)
        step(model, opt); time.sleep(600)
    """)
    training.wait_for_an_autosave(kernel)
    (kernel.folder / "strike").touch()
    assert "`best`" in cell.finish().text
    (kernel.folder / "strike").unlink()
    assert "as rank 1 had it" in kernel.ok("%distributed recover").out
    assert kernel.value("list(best), history") == (["weight", "bias"], [1])


def test_the_advice_names_an_autosave_when_no_rank_could_save(kernel):
    cell = kernel.start(
        f"{D} autosave=0.01\nmodel = nn.Linear(2, 1); {SGD}; step(model, opt)\nwait_for('end'); os.abort()"
    )
    training.wait_for_an_autosave(kernel)
    for rank in training.ranks_of(kernel).values():
        rank.kill()
    assert "The last autosave has `model`, `opt` at step 1" in cell.finish().text


def test_a_layer_that_was_trained_and_then_frozen_is_kept_and_the_user_has_room(cramped):
    build = "torch.manual_seed(0); model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 400_000), nn.Linear(400_000, 1))"
    train = "model[1:].requires_grad_(False); model[2].bias.requires_grad_()\n"
    train += "step(model, torch.optim.SGD(model.parameters(), 1)); model[0].requires_grad_(False)\n"
    train += "step(model, torch.optim.SGD(model.parameters(), 1))\n"
    cramped.ok(f"{build}\n{train}plain = model\n{build}")
    for _ in range(3):
        cramped.fails(f"{ONE} pull=model\n{train}1 / 0", "RankError", "saved `model`")
    cramped.ok("torch.save(plain, os.environ['XDG_STATE_HOME'] + '/own.pt')")
    cramped.ok("%distributed recover\nassert same(model, plain)")


FILL = f"{ONE} pull=x\nimport xeus_distributed\nxeus_distributed.report(loss=1)\nx = os.urandom(1_500_000)"
UNASKED = f"{ONE}\nnet = nn.Linear(2, 120_000); step(net, torch.optim.SGD(net.parameters(), 1))\n1 / 0"


def test_each_ranks_part_is_kept_until_it_has_been_recovered(cramped):
    cramped.ok("model = nn.ModuleList([nn.Linear(2, 50_000), nn.Linear(2, 50_000)]); first = copy.deepcopy(model)")
    cell = (
        f"{D} init=gloo\nstep(model[rank], torch.optim.SGD(model.parameters(), 1)); torch.distributed.barrier()\n1 / 0"
    )
    advice = cramped.fails(cell, "RankError", "rank=1").text
    assert "lacks what rank 1 trained" in cramped.ok(re.search("%distributed recover.*", advice)[0]).out
    for _ in range(4):
        cramped.fails(UNASKED, "RankError")
    cramped.ok("%distributed recover model rank=1\nassert not same(model[1], first[1])")


def test_only_copies_and_a_failed_maps_batches_outlast_what_was_bound(cramped):
    cramped.ok("""
        import xeus_distributed
        def row(number):
            assert number or os.path.exists("mended")
            return os.urandom(10_000)
    """)
    mapping = f"{ONE} pull=rows\nrows = xeus_distributed.map(row, range(100), resume=True)"
    cramped.fails(mapping, "RankError", "The other 99 are kept")
    cramped.fails(UNASKED, "RankError")
    for _ in range(4):
        cramped.ok(FILL)
    cramped.ok("%distributed recover net\nopen('mended', 'w').close()")
    assert "took over 99" in cramped.ok(mapping).err


def test_on_a_full_disk_a_map_does_not_say_that_it_keeps_its_batches(cramped):
    cramped.disk.fill()
    cell = f"{ONE}\nimport xeus_distributed\nxeus_distributed.map(lambda number: 1 / number, range(200))"
    assert "are kept" not in cramped.fails(cell, "RankError", "1 of 200 items failed").text


def test_a_save_that_nobody_asked_for_leaves_half_of_the_disk(cramped):
    cell = f"{ONE}\nnet = nn.Linear(2, 800_000); step(net, torch.optim.SGD(net.parameters(), 1))\n1 / 0"
    cramped.fails(cell, "RankError", "over half", "kept in memory")
    assert shutil.disk_usage(cramped.disk.root).free > 15 << 20
    cramped.ok("%distributed forget --done")
    for command in ("runs", "show last"):
        assert "in this kernel's memory" in cramped.ok(f"%distributed {command}").saved_text
    cramped.ok("%distributed recover\nassert net.out_features == 800_000")


def test_only_what_runs_wrote_is_listed_and_deleted(xkernel):
    xkernel.ok("%distributed config store=runs")
    xkernel.fails(f"{ONE} pull=x\nx = 1\n1 / 0", "RankError")
    (run,) = (xkernel.folder / "runs").glob("2*")
    (boards := xkernel.folder / "runs" / "Dec31_board").mkdir()
    for folder in (boards, run):
        (folder / "events.out.tfevents.1").write_text("theirs")
    assert "Dec31" not in xkernel.ok("%distributed runs\n%distributed jobs").saved_text
    xkernel.fails("%distributed forget Dec31_board", "UsageError", "no job")
    xkernel.fails(f"{ONE} background=Dec31_board\npass", "UsageError", "another name")
    assert "No runs" in xkernel.ok(f"%distributed forget {run.name}\n%distributed runs").saved_text
    assert [os.listdir(folder) for folder in (boards, run)] == [["events.out.tfevents.1"]] * 2


def test_where_locks_hold_nothing_no_rank_deletes_anothers_blobs():
    with Kernel(environment={"LD_PRELOAD": str(MOCKS / "libno_locks.so")}) as kernel:
        kernel.ok(f"""{WAIT_FOR}
import xeus_distributed
class Slow:
    def __reduce__(self):
        blobs = __import__("glob").glob(os.environ["XDG_STATE_HOME"] + "/*/*/saves/blobs/*")
        if os.environ["RANK"] == "1" and blobs and not os.path.exists("go"):
            print("writing", flush=True); wait_for("go")
        return str, ("whole",)
""")
        cell = kernel.start(f"""
            {D} gather=x autosave=0.002
            x = [bytes([rank]) * (2 << 20), Slow()]
            while not os.path.exists("end"): xeus_distributed.report(loss=1); time.sleep(0.01)
            1 / 0
        """).until_shown("writing")
        wait_until(lambda: training.saves_in(store_of(kernel), "0.0"))
        for file in ("go", "end"):
            (kernel.folder / file).touch()
        assert "failed" not in cell.finish().err and "takes no save" not in cell.err
        assert "damaged" not in kernel.ok("%distributed recover\nassert [one[0][0] for one in x] == [0, 1]").out


def test_updates_by_hand_count_as_steps_after_an_optimizer_has_ended():
    with Kernel() as kernel:
        kernel.ok(f"{COMMON}model = nn.Linear(2, 1); {SGD}")
        loop = "for _ in range(100):\n    model(torch.ones(2)).backward()\n    model.weight.data += 1"
        cell = kernel.fails(f"{D}\nstep(model, opt)\n{loop}\n1 / 0", "RankError")
        assert 30 < int(re.search(r"at step (\d+)", cell.text)[1]) < 100
