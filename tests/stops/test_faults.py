import contextlib
import os
import random
import re
from pathlib import Path

import psutil
import pytest

from ..soak.playing import KINDS, play_all
from ..soak.rounds import MISSED
from ..support.kernel import Kernel


@pytest.mark.parametrize(("kind", "only_here"), [("cells", "kernel killed"), ("jobs", "not started")])
@pytest.mark.parametrize("times", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_every_moment_and_every_fault(kind, only_here, times):
    rounds = KINDS[kind]
    shuffled = random.Random(1).sample(rounds.PAIRS, len(rounds.PAIRS))
    names = (*rounds.MOMENTS, *rounds.FAULTS)
    chosen = {pair for name in names for pair in [pair for pair in shuffled if name in pair][:times]}
    # Only this pair is sure to end in that way. On a full disk, for one, a job may still find room to start.
    chosen.add(("pickling", "kill kernel"))
    endings = list(play_all(kind, ((moment, fault, seed) for seed, (moment, fault) in enumerate(sorted(chosen)))))
    assert [ending for ending in endings if ending[1].startswith("BROKEN")] == []
    assert {"ok", "RankError", "KeyboardInterrupt", only_here} <= {ending for _, ending in endings}


def test_every_fault_in_the_middle_of_a_save():
    pairs = [pair for pair in KINDS["saves"].PAIRS if pair[0] != "step"]
    endings = {ending for _, ending in play_all("saves", ((*pair, seed) for seed, pair in enumerate(pairs)))}
    assert endings == {"recovered", "from an autosave"}


def test_a_round_whose_fault_hits_nothing_does_not_pass():
    # No code of the cell runs in a template, so nothing can raise there.
    ((_, ending),) = play_all("cells", [("standby", "exception", 0)])
    assert ending.startswith("BROKEN") and MISSED in ending


def open_in(kernel):
    """What the descriptors are open on. IPython's history and the front end's heartbeat reopen theirs at any time."""
    ports, history = kernel.manager.ports, str(kernel.root / "ipython")
    of_front_end = {one.fd for one in psutil.Process(kernel.pid).net_connections("tcp") if one.laddr.port in ports}
    names = []
    for path in Path(f"/proc/{kernel.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if not (name := os.readlink(path)).startswith(history) and int(path.name) not in of_front_end:
                names.append(re.sub(r"\d+", "", name))
    return sorted(names)


def test_cells_leave_no_descriptor_or_thread_behind(xkernel):
    def after_cells():
        xkernel.ok("%%distributed nprocs=2 standby=on pull=data\nimport psutil\ndata += b'x'")
        xkernel.fails("%%distributed nprocs=1 group=g\ndata.nothing", "RankError")
        xkernel.ok("%distributed stop")
        process = psutil.Process(xkernel.pid)
        return open_in(xkernel), process.num_threads(), len(process.children())

    xkernel.ok("data = bytearray(2 << 20)")
    first = after_cells()
    for _ in range(4):
        assert after_cells() == first


def test_a_group_survives_a_kernel_that_can_start_no_thread():
    with Kernel() as kernel:
        kernel.ok("%%distributed nprocs=1 group=g\nkept = 41")
        kernel.ok("""
            import ctypes, xeus_distributed
            libc, settings = ctypes.CDLL(None), ctypes.create_string_buffer(128)
            libc.pthread_attr_init(settings)
            libc.pthread_attr_setstacksize(settings, ctypes.c_size_t(1 << 47))
            assert libc.pthread_setattr_default_np(settings) == 0
        """)
        kernel.ok("%%distributed group=g\nfor _ in range(10_000): print(kept, 'x' * 1000)")
        assert kernel.value("(xeus_distributed.last_run().log_dir / 'rank-0.stdout').stat().st_size") == 10_040_000
