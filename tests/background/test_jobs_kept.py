"""One cell's mistake neither ends a job nor deletes what another run left."""

import signal

from ..support import jobs
from ..support.jobs import WAIT_FOR, folder_of, rows, wait_for_state
from ..support.kernel import Kernel, wait_until
from ..support.small_disk import SmallDisk

B = "%%distributed nprocs=2 background=j"
STEPS = """
import xeus_distributed
print("job")
while not os.path.exists("end"):
    time.sleep(0.005)
    xeus_distributed.report()
"""


def test_a_job_goes_on_after_an_inner_cell_that_was_stopped_twice(xkernel):
    xkernel.ok(WAIT_FOR)
    xkernel.ok(f"{B} init=gloo\nimport torch\n{STEPS}")
    cell = xkernel.start("""
        %%distributed into=j
        try:
            print("asleep"); time.sleep(600)
        finally:
            print("leaving"); wait_for("later"); torch.distributed.barrier()
    """).until_shown("asleep", 2)
    xkernel.interrupt()
    cell.until_shown("leaving", 2)
    xkernel.interrupt()
    assert cell.finish(30).ename == "KeyboardInterrupt"
    for name in ("later", "end"):
        (xkernel.folder / name).touch()
    wait_for_state(xkernel, "j", "done")
    (xkernel.folder / "end").unlink()


def test_a_save_that_was_only_looked_at_outlasts_the_mended_cell():
    with Kernel() as kernel:
        kernel.ok(f"{B} pull=x\nx = ['trained']\n1 / 0")
        kernel.fails("%distributed attach j", "RankError", "%distributed recover")
        kernel.restart()
        kernel.ok(f"{B} pull=x\nx = ['mended']")
        assert "j.1" in kernel.ok("%distributed attach j").err
        kernel.fails("%distributed attach j.1", "RankError", "ZeroDivisionError")
        assert "saves wait" in rows(kernel)["j.1"]
        kernel.ok("%distributed recover\nassert x == ['trained']")
        assert "results collected" in rows(kernel)["j.1"]


def test_a_refused_cell_leaves_the_job_of_its_name_and_its_logs(xkernel):
    xkernel.ok(f"{B} pull=x logs=kept\nx = 1\nprint('first')")
    xkernel.ok("%distributed attach j")
    for options in ("logs=/dev/null/below", "logs=kept gpus=99", "logs=kept ranks=7"):
        xkernel.fails(f"{B} {options}\npass", "UsageError")
    assert xkernel.ok("del x\n%distributed attach j\nassert x == 1").out.count("first") == 2
    assert (xkernel.folder / "kept" / "rank-0.stdout").read_text() == "first\n"


def test_a_running_jobs_logs_are_kept_apart_from_other_cells(xkernel):
    xkernel.ok(WAIT_FOR)
    xkernel.ok(f"{B} logs=shared\n{STEPS}")
    log = xkernel.folder / "shared" / "rank-0.stdout"
    wait_until(lambda: log.read_text() == "job\n")
    for options in ("nprocs=1", "into=j"):
        assert "shared/2" in xkernel.ok(f"%%distributed {options} logs=shared\nprint('other')").err
        assert (log.read_text(), (log.parent / "2" / log.name).read_text()) == ("job\n", "other\n")


def test_reported_numbers_outlast_the_output_around_them(xkernel):
    xkernel.ok("""
        %%distributed nprocs=1 background=j
        import os, xeus_distributed
        for step in range(1000):
            os.write(1, b"x" * 329_999 + b"\\n")
            xeus_distributed.report(step, loss=1.0)
    """)
    wait_for_state(xkernel, "j", "done")
    assert sum(path.stat().st_size for path in folder_of(xkernel, "j").glob("events-*")) < 257 << 20
    xkernel.ok("%distributed attach j\nimport xeus_distributed")
    assert xkernel.value("[one['step'] for one in xeus_distributed.last_run().metrics]") == list(range(1000))


def test_results_that_wait_for_room_are_written_at_a_shutdown():
    with SmallDisk() as disk, Kernel(**disk.for_kernel) as kernel:
        kernel.ok(WAIT_FOR)
        kernel.ok(f"{B} pull=data\nwait_for('end')\ndata = b'1' * 1_000_000")
        disk.fill()
        (kernel.folder / "end").touch()
        assert "only in memory" in wait_for_state(kernel, "j", "done")
        (supervisor,) = jobs.supervisors(kernel)
        supervisor.suspend()
        disk.make_room()
        supervisor.send_signal(signal.SIGTERM)
        supervisor.resume()
        wait_until(lambda: not jobs.supervisors(kernel))
        kernel.ok("%distributed attach j\nassert len(data) == 1_000_000")
