"""A real Slurm with two nodes on this machine, in a network namespace that has only loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from .kernel import wait_until

NODES = ("alpha", "beta")
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
ReturnToService=2
KillWait=2
StateSaveLocation={root}
SlurmctldPidFile={root}/controller.pid
SlurmctldLogFile={root}/controller.log
SlurmdSpoolDir={root}/%n
SlurmdPidFile={root}/%n.pid
SlurmdLogFile={root}/%n.log
NodeName=alpha NodeHostname=localhost NodeAddr=127.0.0.1 Port=6901 CPUs=2
NodeName=beta NodeHostname=localhost NodeAddr=127.0.0.1 Port=6902 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self):
        self.root = Path(tempfile.mkdtemp(prefix="slurm"))
        self.environment = {"SLURM_CONF": str(self.root / "slurm.conf")}
        self._daemons = [subprocess.Popen(["unshare", "--net", "sleep", "infinity"])]
        namespace = f"/proc/{self._daemons[0].pid}/ns/net"
        wait_until(lambda: os.readlink(namespace) != os.readlink("/proc/self/ns/net"))
        self.prefix = ["nsenter", f"--net={namespace}"]

    def start(self):
        self.run("ip", "link", "set", "lo", "up")
        # Name look-ups ignore a machine whose only address is 127.0.0.1.
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        root = self.root
        root.chmod(0o755)
        (root / "slurm.conf").write_text(CONFIGURATION.format(root=root, host=socket.gethostname().partition(".")[0]))
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)
        self._daemon(
            "munged",
            "--foreground",
            "--force",
            f"--socket={root}/munge.socket",
            *(f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")),
        )
        wait_until((root / "munge.socket").exists)
        self._daemon("slurmctld", "-D", "-c")
        for node in NODES:
            self._daemon("slurmd", "-D", "-N", node)
        self.wait_until_idle(60)

    def stop(self):
        with contextlib.suppress(Exception):
            self.run("scancel", "--user=root")
            self.wait_until_idle()
        for daemon in reversed(self._daemons):
            daemon.terminate()
            daemon.wait(30)
        shutil.rmtree(self.root)

    def wait_until_idle(self, seconds=30):
        wait_until(
            lambda: (
                self.run("sinfo", "--noheader", "--Node", "--format=%T").split() == ["idle"] * 2 and not self.jobs()
            ),
            seconds,
            "an empty queue",
        )

    def jobs(self):
        return self.run("squeue", "--noheader", "--format=%i").split()

    def run(self, *command):
        return subprocess.run(
            [*self.prefix, *command], env=os.environ | self.environment, check=True, capture_output=True, text=True
        ).stdout

    def _daemon(self, *command):
        self._daemons.append(
            subprocess.Popen(
                [*self.prefix, *command],
                env=os.environ | self.environment,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        )
