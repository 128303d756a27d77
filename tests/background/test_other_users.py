"""A kernel of one unprivileged user, and what a second one can do with its files and its socket."""

import json
import subprocess
import sys
from pathlib import Path

from ..support.jobs import rows, wait_for_state
from ..support.kernel import Kernel, wait_until

OWNER, OTHER = 61001, 61002
TRY_ALL = """
import json, socket, sys
def attempt(path):
    try:
        socket.socket(socket.AF_UNIX).connect(path) if path.endswith("socket") else open(path, "rb").read(1)
    except PermissionError:
        return "refused"
    return "allowed"
print(json.dumps([attempt(path) for path in sys.argv[1:]]))
"""


def as_user(user):
    return ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]


def reachable(folder):
    """A prefix under which other users can reach our environment, even if it lies in root's home."""
    closed = next((parent for parent in reversed(folder.parents) if not parent.stat().st_mode & 0o001), None)
    if closed is None:
        return []
    stage = (
        'exec 3<"$1" && mount -t tmpfs -o mode=755 none "$2" && mkdir -p "$1" && '
        'mount --no-canonicalize --bind /proc/self/fd/3 "$1" && shift 2 && exec "$@"'
    )
    return ["unshare", "--mount", "sh", "-c", stage, "sh", str(folder), str(closed)]


def test_a_second_user_can_read_nothing_and_connect_to_nothing():
    environment = reachable(Path(sys.prefix))
    with Kernel(prefix=environment + as_user(OWNER), user=OWNER, environment={"HOME": "/nonexistent"}) as kernel:
        for shared in (kernel.root, kernel.folder, kernel.temp):
            shared.chmod(0o755)
        kernel.ok("import numpy; data = numpy.ones(10**6)")
        kernel.ok("%%distributed nprocs=2 gather=total logs=kept\ntotal = int(data.sum())")
        assert kernel.value("total, __import__('os').getuid()") == ([10**6] * 2, OWNER)

        cell = kernel.start(
            "%%distributed nprocs=1\nimport time\nprint('ready', data[0]); time.sleep(600)"
        ).until_shown("ready")
        memory = [
            path
            for path in Path(f"/proc/{kernel.pid}/fd").iterdir()
            if path.is_symlink() and "memfd:xeus" in str(path.readlink())
        ]
        private = [
            wait_until(lambda name=name: next(kernel.temp.glob(f"xdist-*/{name}"), None))
            for name in ("job*/cell_*.py", "job*/socket", "logs*/rank-0.stdout", "template*.state")
        ]
        targets = [*private, memory[0], kernel.folder / "kept" / "rank-0.stdout"]
        for user, outcome in ((OWNER, "allowed"), (OTHER, "refused")):
            tried = subprocess.check_output(
                [*environment, *as_user(user), sys.executable, "-c", TRY_ALL, *targets], cwd="/"
            )
            assert json.loads(tried) == [outcome] * len(targets)
        assert [
            one for process in kernel.processes() for one in process.net_connections() if one.status == "LISTEN"
        ] == []
        kernel.interrupt()
        assert "rank 0: line 3" in cell.finish().text


def test_a_second_user_can_neither_read_nor_attach_to_a_job():
    environment = reachable(Path(sys.prefix))

    def kernel_of(user, **variables):
        return Kernel(prefix=environment + as_user(user), user=user, environment={"HOME": "/nonexistent", **variables})

    with kernel_of(OWNER) as owner, kernel_of(OTHER, XDG_STATE_HOME=str(owner.state)) as other:
        owner.root.chmod(0o755)
        owner.ok("%%distributed nprocs=1 background=done pull=secret\nsecret = 1")
        owner.ok("%%distributed nprocs=1 background=running\nimport time\nprint('secret'); time.sleep(600)")
        wait_for_state(owner, "done", "done")
        store = owner.state / "xeus-distributed"
        targets = [path for path in store.rglob("*") if not path.is_dir() and path != store / "done" / "socket"]
        assert len(targets) >= 9
        for user, outcome in ((OWNER, "allowed"), (OTHER, "refused")):
            command = [*environment, *as_user(user), sys.executable, "-c", TRY_ALL, *targets]
            assert json.loads(subprocess.check_output(command, cwd="/")) == [outcome] * len(targets)
        # It is refused even where the owner has opened the folders to all.
        for mode in (0o700, 0o777):
            for path in (store, store / "running", store / "running" / "socket"):
                path.chmod(mode)
            for command in ("jobs", "attach done", "attach running", "stop running", "forget done"):
                other.fails(f"%distributed {command}", "UsageError", "belongs to another user")
            other.fails("%%distributed into=running\n1", "UsageError", "belongs to another user")
        other.ok(f"""
            import contextlib, socket
            with socket.socket(socket.AF_UNIX) as line, contextlib.suppress(ConnectionError):
                line.connect({str(store / "running" / "socket")!r})
                line.sendall(b'{{"type": "stop"}}\\n')
                assert line.recv(100) == b""
        """)
        assert " running " in rows(owner)["running"] and store.stat().st_mode & 0o777 == 0o700
        owner.ok("%distributed stop running")
