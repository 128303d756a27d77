"""A real kernel, driven as a front end drives it."""

import contextlib
import os
import queue
import re
import shutil
import socket
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
from jupyter_client import KernelManager
from jupyter_client.connect import port_names

KERNELS = ("xdistributed", "ipykernel")
MOCKS = Path(__file__).parents[2] / "build" / "release" / "tests" / "core" / "mocks"
# A kernel's prefix: made-up counters in a mount namespace of its own, for both cgroup versions.
_COUNTERS = """
    mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory
    echo 500000000 | tee memory.max memory/memory.limit_in_bytes
    echo 0 | tee memory.current memory/memory.usage_in_bytes
    cd "$OLDPWD" && exec "$@"
"""
WITH_500_MB = ["unshare", "--map-root-user", "--mount", "sh", "-c", _COUNTERS, "sh"]
# The first optimizer imports dynamo. Once the notebook has, the templates follow, and each rank saves over a second.
IMPORT_TORCH = "import torch, torch._dynamo"
# %reset runs the collector, which would walk through every library after each test.
FORGET_NAMES = "__import__('gc').freeze()\n%reset -f\n__import__('gc').unfreeze()"
# It does not say globals(), which would have all of the notebook's names sent first.
CLEAR_RANK = """
    %%distributed group=g
    (lambda names: [names.pop(one) for one in list(names) if one[:2] != "__"])((lambda: 0).__globals__);
"""


def wait_until(condition, seconds=60, what=None):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what or condition}"
        time.sleep(0.01)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_template(process):
    """A template has its name from Python's start until torch 2.4 renames it. Only a rank has a socket as number 4."""
    if process.name() == "xdist-template":
        return True
    with contextlib.suppress(OSError):
        is_starting = "XEUS_DISTRIBUTED_TEMPLATE" in process.environ() and process.cmdline()[1:2] != ["keeper"]
        return is_starting and "socket:" not in os.path.realpath(f"/proc/{process.pid}/fd/4")
    return process.cmdline()[1:2] == ["template"]


def is_rank(process):
    with contextlib.suppress(psutil.Error):
        return "boot.py" in " ".join(process.cmdline()) and not is_template(process)
    return False


class Cell:
    """One request, and what has come back for it so far."""

    def __init__(self, kernel, message_id):
        self.kernel, self.id = kernel, message_id
        self.messages = []
        self.reply = None
        self.idle = False

    def until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition(self):
            assert time.monotonic() < deadline, f"waited {seconds} s; the cell shows:\n{self.text[-3000:]}"
            self.kernel.pump()
        return self

    def until_shown(self, text, count=1):
        self.until(lambda cell: cell.idle or (cell.out + cell.err + cell.panel).count(text) >= count)
        assert (self.out + self.err + self.panel).count(text) >= count, self.text
        return self

    def finish(self, seconds=120):
        self.until(lambda cell: cell.idle, seconds)
        while self.reply is None:
            reply = self.kernel.client.get_shell_msg(timeout=10)
            if (cell := self.kernel.cells.get(reply["parent_header"]["msg_id"])) is not None:
                cell.reply = reply["content"]
        return self

    def of_type(self, *types):
        return [message["content"] for message in self.messages if message["msg_type"] in types]

    def stream(self, name):
        return "".join(content["text"] for content in self.of_type("stream") if content["name"] == name)

    @property
    def out(self):
        return self.stream("stdout")

    @property
    def err(self):
        return self.stream("stderr")

    @property
    def lines(self):
        return sorted(self.out.splitlines())

    @property
    def status(self):
        return self.reply["status"]

    @property
    def ename(self):
        return self.reply.get("ename")

    @property
    def traceback(self):
        """With the block of advice below it."""
        lines = [line for error in self.of_type("error") for line in error["traceback"]]
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join([*lines, *(block["text/plain"] for block in self.advice)]))

    @property
    def advice(self):
        shown = self.of_type("display_data")
        return [one["data"] for one in shown if one["metadata"].get("xeus_distributed") == "advice"]

    @property
    def text(self):
        return self.out + self.err + self.traceback

    @property
    def panels(self):
        """Every state of the live panel. Ranks' own display ids end in their rank."""
        shown = self.of_type("display_data", "update_display_data")
        return [
            one["data"]
            for one in shown
            if re.fullmatch(r"[0-9a-f]{16}", (one.get("transient") or {}).get("display_id", ""))
        ]

    @property
    def panel(self):
        return self.panels[-1]["text/plain"] if self.panels else ""

    @property
    def saved(self):
        """The outputs that a front end would be left with."""
        outputs, clear_next = [], False
        for message in self.messages:
            kind, content = message["msg_type"], message["content"]
            display_id = (content.get("transient") or {}).get("display_id")
            if kind == "clear_output":
                outputs, clear_next = (outputs, True) if content["wait"] else ([], False)
            elif kind == "update_display_data":
                outputs = [(key, content["data"] if key == display_id else data) for key, data in outputs]
            elif kind == "stream":
                outputs, clear_next = [] if clear_next else outputs, False
                # A kernel may cut a stream anywhere, even inside one print, and front ends join the pieces.
                key = ("stream", content["name"])
                before = outputs.pop()[1]["text/plain"] if outputs and outputs[-1][0] == key else ""
                outputs.append((key, {"text/plain": before + content["text"]}))
            elif kind in ("display_data", "execute_result"):
                outputs, clear_next = [] if clear_next else outputs, False
                outputs.append((display_id, content["data"]))
        return [data for _, data in outputs]

    @property
    def saved_text(self):
        return "".join(data.get("text/plain", "").removesuffix("\n") + "\n" for data in self.saved)


def _held_port():
    """Linux gives a bound port to nobody who asks for a free one, and the kernel can still listen on it."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return held


class Kernel:
    """It has its own directory and temp folder, so that what it leaves behind can be seen."""

    def __init__(self, name="xdistributed", environment=None, prefix=(), user=None, parent=None, command=None):
        """A `command` starts somebody else's kernel, which is left without our extension."""
        self.name = name
        # Short, for the socket's sake, and with a space and an accent, for every test's.
        self.root = Path(tempfile.mkdtemp(prefix="é ", dir=parent))
        self.folder, self.temp = self.root / "work", self.root / "tmp"
        self.folder.mkdir()
        self.temp.mkdir()
        variables = {
            **os.environ,
            "TMPDIR": str(self.temp),
            "IPYTHONDIR": str(self.root / "ipython"),
            "XDG_STATE_HOME": str(self.root / "state"),
            **(environment or {}),
        }
        self.state = Path(variables["XDG_STATE_HOME"])
        # ipykernel leaves descriptors alone when it sees this.
        variables.pop("PYTEST_CURRENT_TEST", None)
        # Sockets in the file system, which also reach a kernel that `prefix` puts in another network namespace.
        # xeus reads back only 32 bytes of their address.
        self._sockets = Path(tempfile.mkdtemp()) if parent else self.root
        self._held = [] if prefix else [_held_port() for _ in port_names]
        ports = {name: held.getsockname()[1] for name, held in zip(port_names, self._held, strict=False)}
        address = {"transport": "ipc", "ip": str(self._sockets / "k")} if prefix else {**ports, "cache_ports": False}
        self.manager = KernelManager(
            kernel_name="python3" if name == "ipykernel" else name, connection_file=str(self.root / "k.json"), **address
        )
        self.manager.kernel_spec.argv = [*prefix, *(command or self.manager.kernel_spec.argv)]
        if user is not None:
            self.manager.write_connection_file()
            for path in [self.root, *self.root.iterdir()]:
                os.chown(path, user, user)
        self.manager.start_kernel(cwd=str(self.folder), env=variables)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=60)
        self.pid = self.manager.provisioner.process.pid
        self.cells = {}
        self.comm_messages = []
        self.updates = []
        """Every update of a display, whichever cell it came under."""
        if command is None:
            self.ok("%load_ext xeus_distributed")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.client.stop_channels()
        # With nothing left to end, the kernel is killed: tearing torch's modules down would take a second.
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=not self.manager.is_alive() or not self.leftovers())
        # A test that failed may have left a background job, which would outlive the kernel.
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if "xdistributed-background" in "".join(process.cmdline()[:1]):
                    process.kill()
        for held in self._held:
            held.close()
        for folder in (self.root, self._sockets):
            shutil.rmtree(folder, ignore_errors=True)

    def pump(self):
        try:
            message = self.client.get_iopub_msg(timeout=0.05)
        except queue.Empty:
            assert self.manager.is_alive(), "the kernel died"
            return
        if message["msg_type"] == "comm_msg":
            self.comm_messages.append(message)
        if message["msg_type"] == "update_display_data":
            self.updates.append(message["content"])
        if (cell := self.cells.get(message["parent_header"].get("msg_id"))) is not None:
            cell.messages.append(message)
            cell.idle = cell.idle or message["content"].get("execution_state") == "idle"

    def watch(self, message_id):
        return self.cells.setdefault(message_id, Cell(self, message_id))

    def start(self, code, **options):
        options = {"allow_stdin": False, "stop_on_error": False, **options}
        return self.watch(self.client.execute(textwrap.dedent(code).lstrip("\n"), **options))

    def run(self, code, **options):
        return self.start(code, **options).finish()

    def ok(self, code, **options):
        cell = self.run(code, **options)
        assert cell.status == "ok", cell.text
        return cell

    def fails(self, code, ename, *fragments):
        cell = self.run(code)
        assert (cell.status, cell.ename) == ("error", ename), cell.text
        for fragment in fragments:
            assert fragment in cell.text, cell.text
        return cell

    def value(self, expression):
        answer = self.ok("", user_expressions={"it": f"repr(({expression}))"}).reply["user_expressions"]["it"]
        assert answer["status"] == "ok", answer
        return eval(eval(answer["data"]["text/plain"]))

    def request(self, method, *arguments):
        return getattr(self.client, method)(*arguments, reply=True, timeout=30)["content"]

    def prompt(self):
        return self.client.get_stdin_msg(timeout=30)["content"]

    def interrupt(self):
        self.manager.interrupt_kernel()

    def rank_pids(self):
        return self.value("[one.pid for one in __import__('xeus_distributed').last_run().ranks]")

    def processes(self):
        """Every live process that has this kernel's temp folder in its environment, wherever it has been reparented."""
        found = []
        for process in psutil.process_iter():
            try:
                if process.pid != self.pid and process.environ().get("TMPDIR") == str(self.temp):
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def leftovers(self):
        """What should not outlive a cell. The templates, the log folders and their guard stay."""
        processes = []
        for process in self.processes():
            try:
                command = process.cmdline()
                if is_template(process):
                    continue
                # The helpers that a plain cell's own multiprocessing keeps for the kernel's life.
                if process.ppid() == self.pid and "from multiprocessing." in " ".join(command):
                    continue
            except psutil.Error:
                continue
            if command and not (len(command) == 4 and command[1] == "guard"):
                processes.append(command)
        return processes + list(self.temp.glob("xdist-*/job*"))

    def is_listening(self):
        ports = {held.getsockname()[1] for held in self._held}
        return any(one.status == psutil.CONN_LISTEN and one.laddr.port in ports for one in psutil.net_connections())

    def restart(self):
        self.manager.restart_kernel(now=True)
        self.client.wait_for_ready(timeout=60)
        self.pid = self.manager.provisioner.process.pid
        self.ok("%load_ext xeus_distributed")

    def stop_groups(self):
        """The templates stay, as between a user's cells, which saves most tests from importing torch again."""
        for name in re.findall(r"^Group '(.*?)'", self.ok("%distributed status").out, re.MULTILINE):
            self.ok(f"%distributed stop group={name}")

    def reset(self):
        self.stop_groups()
        self.ok(f"%distributed auto off\n%distributed config reset\n{FORGET_NAMES}")
        self.cells.clear()
        self.updates.clear()
