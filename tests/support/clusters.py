"""Real Slurm, sshd and Ray on a `Network`. Each has the `options` that choose it, and the notebook's `environment`."""

import os
import shutil
import subprocess
import sys

from .kernel import Kernel, wait_until


class Cluster:
    environment = {}

    def __init__(self, network):
        self.network = network

    def run(self, *command):
        return self.network.notebook.run(*command, environment=self.environment)

    def kernel(self, shares_disk=False, prefix=()):
        # nsenter would leave the kernel's directory.
        enter = [*self.network.notebook.prefix, "--wd=.", *prefix]
        parent = None if shares_disk else self.network.private
        return Kernel(environment={"CUDA_VISIBLE_DEVICES": "", **self.environment}, prefix=enter, parent=parent)

    def is_idle(self):
        return True


class Slurm(Cluster):
    options = "nodes=2"
    refused = "nodes=2 slurm=--nodelist=alpha,gamma", "node name"
    CONFIGURATION = """
        ClusterName=test
        SlurmctldHost=notebook(10.77.0.1)
        SlurmUser=root
        AuthInfo=socket={root}/munge.socket
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/affinity
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        GresTypes=gpu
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
        NodeName=alpha NodeAddr=10.77.0.2 CPUs=2 Gres=gpu:2
        NodeName=beta NodeAddr=10.77.0.3 CPUs=2 Gres=gpu:2
        PartitionName=all Nodes=ALL Default=YES
    """

    def __init__(self, network):
        super().__init__(network)
        root, notebook = network.root, network.notebook
        # Slurm leaves gloo's interface to the site.
        self.environment = {"SLURM_CONF": str(root / "slurm.conf"), "GLOO_SOCKET_IFNAME": "eth0"}
        (root / "slurm.conf").write_text(self.CONFIGURATION.format(root=root))
        # Slurm only needs a GPU to be some device.
        (root / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)
        files = (f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed"))
        notebook.start("munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files)
        wait_until((root / "munge.socket").exists)
        notebook.start("slurmctld", "-D", "-c", environment=self.environment)
        for node in network.nodes:
            node.start("slurmd", "-D", "-N", node.name, environment=self.environment)
        wait_until(self.is_idle, 60, "Slurm's nodes")

    def kernel(self, shares_disk=False, prefix=()):
        kernel = super().kernel(shares_disk, prefix)
        # The nodes get the notebook's variables, and so its temp folder's path.
        for node in self.network.nodes:
            node.path(kernel.temp).mkdir(parents=True, exist_ok=True)
        return kernel

    def is_idle(self):
        return self.run("sinfo", "--noheader", "--Node", "--format=%T").split() == ["idle"] * 2 and not self.jobs()

    def jobs(self):
        return self.run("squeue", "--noheader", "--format=%i").split()


class Ssh(Cluster):
    """Nothing can call the notebook, which can reach only the nodes' ssh, and that forwards no port."""

    options = "hosts=alpha,beta"
    refused = "hosts=alpha,nobody@beta", "cannot log in to nobody@beta: nobody@beta: Permission denied"

    def __init__(self, network):
        super().__init__(network)
        root = network.root
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / key], check=True)
        variables = " ".join(f"{name}={value}" for name, value in network.node_variables.items())
        (root / "sshd_config").write_text(
            f"HostKey {root}/host_key\nAuthorizedKeysFile {root}/user_key.pub\nAllowUsers root\nStrictModes no\n"
            f"PidFile none\nDisableForwarding yes\nSetEnv {variables}\n"
        )
        names = ",".join(node.name for node in network.nodes)
        (root / "known_hosts").write_text(f"{names} {(root / 'host_key.pub').read_text()}")
        (root / "ssh_config").write_text(f"IdentityFile {root}/user_key\nUserKnownHostsFile {root}/known_hosts\n")
        for node in network.nodes:
            node.path(network.private / "home" / ".bashrc").write_text("echo Welcome; echo To the cluster >&2\n")
            node.shell("mount -t tmpfs none /run; mkdir /run/sshd")
            node.start(shutil.which("sshd"), "-D", "-f", root / "sshd_config")
            node.drop(f"ip saddr {network.notebook.address} tcp dport != 22")
        # ssh finds the user's own configuration through the password file, so the system's stands in for it.
        network.notebook.shell(f"mount --bind {root}/ssh_config /etc/ssh/ssh_config")
        network.notebook.drop("tcp flags == syn")
        wait_until(lambda: all(":22 " in node.run("ss", "-ltn") for node in network.nodes), 30, "sshd")


class Ray(Cluster):
    """Its head is on the notebook's machine, and runs no work."""

    options = "ray=auto nodes=2"
    refused = "ray=10.77.0.2:1 nodes=2", "cannot reach Ray at 10.77.0.2:1"
    ADDRESS = "10.77.0.1:6379"

    def __init__(self, network):
        super().__init__(network)
        self.environment = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ADDRESS": self.ADDRESS,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
        }
        # A link that the tests have cut comes back, and its node has to be there still.
        variables = {
            **self.environment,
            "RAY_health_check_failure_threshold": "100",
            "RAY_TMPDIR": str(network.private),
        }
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
        start += ["--object-store-memory=80000000"]
        head = "--head", "--num-cpus=0", "--include-dashboard=false", f"--node-ip-address={network.notebook.address}"
        network.notebook.run(*start, *head, environment=variables)
        for node in network.nodes:
            own = f"--address={self.ADDRESS}", "--num-cpus=2", "--num-gpus=2", f"--node-ip-address={node.address}"
            node.start(*start, "--block", *own, environment=variables | network.node_variables)
        self._ask("while len(ray.nodes()) < 3: time.sleep(0.1)")

    def _ask(self, code):
        return self.run("timeout", "40", sys.executable, "-c", f"import os, ray, time\nray.init()\n{code}")

    def is_idle(self):
        states = "[one['state'] for one in ray.util.placement_group_table().values()]"
        answer = self._ask(f"print(set({states}) - {{'REMOVED'}} or ray.available_resources()['CPU'], flush=True)")
        return answer.split()[-1] == "4.0"
