import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_without_conda_it_says_how_to_get_it(tmp_path):
    for name in ("run", "environment.yml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "bin").mkdir()
    for program in ("bash", "cmp", "dirname", "flock", "head"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    result = subprocess.run([tmp_path / "run", "demo"], env={"PATH": tmp_path / "bin"}, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "") and "micromamba-installation" in result.stderr


def test_exec_keeps_the_directory_output_and_status(tmp_path):
    command = [ROOT / "run", "exec", "python", "-c", "import os, sys; print(os.getcwd(), sys.prefix); sys.exit(7)"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (7, f"{tmp_path} {os.environ['CONDA_PREFIX']}\n")
