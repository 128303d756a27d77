"""Colab's secrets, with a stand-in for its package that answers only in the notebook's kernel, as Colab does."""

import pytest

from ..support.kernel import Kernel

ERRORS = "class Error(Exception):\n    pass"
USERDATA = """
import os
from google.colab.errors import Error

class NotebookAccessError(Exception):
    pass

class SecretNotFoundError(Error):
    pass

def get(key):
    assert "RANK" not in os.environ, "there is no kernel in this process"
    if key not in ("HF_TOKEN", "WANDB"):
        raise SecretNotFoundError(key)
    return key[::-1]
"""


@pytest.fixture
def colab(tmp_path):
    package = tmp_path / "site-packages" / "google" / "colab"
    package.mkdir(parents=True)
    for name, text in {"__init__": "", "errors": ERRORS, "userdata": USERDATA}.items():
        (package / f"{name}.py").write_text(text)
    with Kernel("ipykernel", {"PYTHONPATH": str(tmp_path / "site-packages"), "HF_HOME": str(tmp_path)}) as kernel:
        kernel.ok("""
            shell = get_ipython()
            shell.__class__ = type("Shell", (type(shell),), {"__module__": "google.colab._shell"})
            del shell
            import huggingface_hub
            from google.colab import userdata
        """)
        yield kernel


def test_a_rank_reads_what_the_notebook_can(colab):
    colab.ok("""
        %%distributed nprocs=2 gather=found
        found = huggingface_hub.get_token(), userdata.get("wandb".upper())
    """)
    assert colab.value("found") == [("NEKOT_FH", "BDNAW")] * 2
    colab.fails("%%distributed nprocs=1\nuserdata.get('OTHER')", "RankError", "SecretNotFoundError")


def test_a_background_job_has_the_hubs_token_and_stores_none(colab):
    colab.ok("%%distributed nprocs=1 background=job\nassert huggingface_hub.get_token() == 'HF_TOKEN'[::-1]")
    colab.ok("%distributed attach job")
    assert not [path for path in colab.state.rglob("*") if path.is_file() and b"NEKOT_FH" in path.read_bytes()]
    colab.run("%%distributed nprocs=1 background=other\nuserdata.get('WANDB')")
    colab.fails("%distributed attach other", "RankError", "read it in the notebook first")
