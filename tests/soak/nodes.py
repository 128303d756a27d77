"""Faults that need two machines. What a new kernel recovers must be an untouched run's state at the step it names."""

import contextlib
import random
import time

import psutil

from ..support import training
from ..support.clusters import Slurm, Ssh
from ..support.kernel import wait_until
from ..support.network import Network

ROUNDS = 24
MOMENTS = ("step", "autosave")
FAULTS = ("lose node", "cut link", "time limit")
PAIRS = [(moment, fault) for moment in MOMENTS for fault in FAULTS]
FRAMEWORKS = ("ddp", "fsdp", "trainer", "lightning")


class Table:
    def __init__(self):
        self._parts, self._clusters = contextlib.ExitStack(), {}

    def play(self, moment, fault, seed):
        chance, framework = random.Random(f"round {seed}"), FRAMEWORKS[seed % len(FRAMEWORKS)]
        cluster = self._cluster(Slurm if fault == "time limit" else Ssh)
        network, victim = cluster.network, chance.choice(cluster.network.nodes)
        # A lost node takes its shards along, so only an autosave can have the whole of a sharded model.
        needs_autosave = moment == "autosave" or (framework, fault) == ("fsdp", "lose node")
        with cluster.kernel() as kernel:
            options = f"{cluster.options} nprocs=1 gpus=none" + " autosave=0.002" * needs_autosave
            before = _saves_on(network)
            cell = training.start(kernel, framework, options, ranks="", marks=network.root)
            if needs_autosave:
                wait_until(lambda: all(now - old for now, old in zip(_saves_on(network), before, strict=True)), 30)
            time.sleep(chance.uniform(0, 0.3))
            with _struck(cluster, victim, fault):
                assert cell.finish(150).ename == "RankError", cell.text
                wait_until(lambda: not _our_processes(network), 90, "the ranks to end")
            kernel.restart()
            wait_until(cluster.is_idle, 60, "the cluster to be free")
            said = training.recover_and_check(kernel, training.digests_of(framework))
        assert needs_autosave or "autosaved" not in said, said
        return f"{framework} " + ("from an autosave" if "autosaved" in said else "recovered")

    def _cluster(self, kind):
        if kind not in self._clusters:
            self._clusters[kind] = kind(self._parts.enter_context(Network()))
        return self._clusters[kind]

    def close(self):
        self._parts.close()


def _saves_on(network):
    return [set(node.path(network.private).rglob("saves/save.*")) for node in network.nodes]


def _our_processes(network):
    return [one for one in network.leftovers() if isinstance(one, list)]


@contextlib.contextmanager
def _struck(cluster, node, fault):
    if fault == "cut link":
        with node.dropping("ip protocol tcp"):
            yield
        return
    if fault == "time limit":
        cluster.run("scontrol", "update", f"JobId={cluster.jobs()[0]}", "EndTime=now+1")
    else:
        # Everything is frozen first, or the first to die would set the others saving.
        ours = [one for one in node.processes() if training.has_in_command(one, "/xeus_distributed/")]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in ours:
                with contextlib.suppress(psutil.Error):
                    act(process)
    yield
