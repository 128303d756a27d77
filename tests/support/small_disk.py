"""A real file system of a few MiB, in a mount namespace of its own, that a test can fill."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

_ENTER = 'exec nsenter --target "$0" --user --mount --preserve-credentials env --chdir="$PWD" "$@"'


class SmallDisk:
    def __init__(self):
        self._mount_point = Path(tempfile.mkdtemp())
        # It ends with its standard input, and so with this process.
        mount = 'mount -t tmpfs -o size=16m none "$0" && echo ready && exec cat'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, self._mount_point]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"ready\n"
        self.for_kernel = {
            "prefix": ["sh", "-c", _ENTER, str(self._holder.pid)],
            "environment": {"XDG_STATE_HOME": str(self._mount_point)},
        }
        self.root = Path(f"/proc/{self._holder.pid}/root{self._mount_point}")
        """As this process reaches it."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.kill()
        self._holder.communicate()
        self._mount_point.rmdir()

    def fill(self):
        with contextlib.suppress(OSError), open(self.root / "filler", "ab", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 20))

    def make_room(self):
        (self.root / "filler").unlink(missing_ok=True)
