"""Machines made of namespaces: the notebook's and some nodes, on one switch that leads nowhere else."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from .kernel import wait_until


class Machine:
    def __init__(self, name, address):
        self.name, self.address = name, address
        holder = subprocess.Popen(["unshare", "--uts", "--net", "--mount", "sleep", "infinity"])
        self.pid, self._daemons = holder.pid, [holder]
        wait_until(lambda: psutil.Process(self.pid).name() == "sleep")
        self._network = os.readlink(f"/proc/{self.pid}/ns/net")
        self.prefix = ["nsenter", f"--target={self.pid}", "--uts", "--net", "--mount"]
        self.shell(f"hostname {name}; ip link set lo up")

    def run(self, *command, environment=None):
        done = subprocess.run(
            [*self.prefix, *map(str, command)], env=os.environ | (environment or {}), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def shell(self, script):
        return self.run("sh", "-ec", script)

    def start(self, *command, environment=None):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        variables = os.environ | (environment or {})
        self._daemons.append(subprocess.Popen([*self.prefix, *map(str, command)], env=variables, **quiet))

    def path(self, path):
        """What this machine has there, as the tests can open it."""
        return Path(f"/proc/{self.pid}/root{path}")

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                found += [process] if os.readlink(f"/proc/{process.pid}/ns/net") == self._network else []
        return found

    def drop(self, rule):
        """`rule` is an nftables match for packets that come in. Returns its table."""
        table = f"t{os.urandom(4).hex()}"
        chain = f"add table ip {table}; add chain ip {table} in {{ type filter hook input priority 0; }}"
        self.run("nft", f"{chain}; add rule ip {table} in iifname eth0 {rule} drop")
        return table

    @contextlib.contextmanager
    def dropping(self, rule):
        table = self.drop(rule)
        try:
            yield
        finally:
            self.run("nft", f"delete table ip {table}")

    @contextlib.contextmanager
    def limited_to(self, rate):
        self.shell(f"tc qdisc add dev eth0 root tbf rate {rate} burst 128k latency 50ms")
        try:
            yield
        finally:
            self.shell("tc qdisc del dev eth0 root")

    def bytes_sent(self):
        (line,) = (one for one in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines() if "eth0:" in one)
        return int(line.split()[9])

    def stop(self):
        """All that is in the namespace descends from what this object started."""
        while living := self.processes():
            for process in living:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        for daemon in self._daemons:
            daemon.wait()


class Network:
    """All machines see `root`. Each has a `private` folder of its own, at one path."""

    def __init__(self, names=("alpha", "beta")):
        self.root = Path(tempfile.mkdtemp(prefix="net"))
        self.root.chmod(0o755)
        self.private = self.root / "own"
        self.private.mkdir()
        self._switch = Machine("switch", "")
        self.notebook = Machine("notebook", "10.77.0.1")
        self.nodes = [Machine(name, f"10.77.0.{index + 2}") for index, name in enumerate(names)]

    def __enter__(self):
        machines = [self.notebook, *self.nodes]
        self._switch.shell("ip link add bridge type bridge; ip link set bridge up")
        for index, machine in enumerate(machines):
            self._switch.shell(
                f"ip link add port{index} type veth peer name eth0 netns {machine.pid}; "
                f"ip link set port{index} master bridge up"
            )
            # As on Debian and Ubuntu, a machine's own name leads to a loopback address.
            hosts = self.root / f"hosts.{machine.name}"
            names = (f"{'127.0.1.1' if one is machine else one.address} {one.name}\n" for one in machines)
            hosts.write_text("127.0.0.1 localhost\n" + "".join(names))
            machine.shell(
                f"ip address add {machine.address}/24 dev eth0; ip link set eth0 up; mount --bind {hosts} /etc/hosts"
            )
        for node in self.nodes:
            node.shell(f"mount -t tmpfs none {self.private}; mkdir {self.private}/tmp {self.private}/home")
        return self

    def __exit__(self, *_):
        for machine in (*self.nodes, self.notebook, self._switch):
            machine.stop()
        shutil.rmtree(self.root)

    @property
    def node_variables(self):
        return {"TMPDIR": str(self.private / "tmp"), "HOME": str(self.private / "home")}

    def leftovers(self):
        """Our processes and folders on the nodes."""
        found = [path for node in self.nodes for path in node.path(self.private).rglob("xdist-*")]
        for process in (one for node in self.nodes for one in node.processes()):
            with contextlib.suppress(psutil.Error):
                found += [process.cmdline()] if "/xeus_distributed/" in " ".join(process.cmdline()) else []
        return found

    def make_python(self, name, packages):
        """Another environment for the nodes, with all of ours and these files."""
        folder = self.root / name
        subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", folder], check=True)
        for file, text in packages.items():
            path = next(folder.glob("lib/*/site-packages")) / file
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        return folder / "bin" / "python"
