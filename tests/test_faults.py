import random

import psutil

from .soak import FAULTS, MOMENTS, PAIRS, play_all


def test_every_moment_and_every_fault_twice():
    shuffled = random.Random(1).sample(PAIRS, len(PAIRS))
    chosen = {pair for name in (*MOMENTS, *FAULTS) for pair in [pair for pair in shuffled if name in pair][:2]}
    endings = list(play_all((moment, fault, seed) for seed, (moment, fault) in enumerate(sorted(chosen))))
    assert [ending for ending in endings if ending[1].startswith("BROKEN")] == []
    assert {"ok", "RankError", "KeyboardInterrupt", "kernel killed"} <= {ending for _, ending in endings}


def test_cells_leave_no_descriptor_or_thread_behind(xkernel):
    def after_cells():
        xkernel.ok("%%distributed nprocs=2 standby=on pull=data\nimport psutil\ndata += b'x'")
        xkernel.fails("%%distributed nprocs=1 group=g\ndata.nothing", "RankError")
        xkernel.ok("%distributed stop")
        process = psutil.Process(xkernel.pid)
        return process.num_fds(), process.num_threads(), len(process.children())

    xkernel.ok("data = bytearray(2 << 20)")
    assert len({after_cells() for _ in range(5)}) == 1
