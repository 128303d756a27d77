"""A value that was filled into `env=` is in no output, file or command line."""

import os
import subprocess
import sys

import pytest

TOKEN = "hf_made-up-0123456789"
# The kernel's history has what was typed, so no cell spells the token out.
MAKE_TOKEN = f"import os, types\ntoken = os.environ['SOURCE'] = {TOKEN[::-1]!r}[::-1]"


@pytest.fixture
def kernel(xkernel):
    xkernel.ok(MAKE_TOKEN)
    yield xkernel
    assert TOKEN not in repr([cell.messages for cell in xkernel.cells.values()])
    assert [path for path in xkernel.root.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()] == []


def run_script(kernel, **variables):
    variables = {**os.environ, "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", **variables}
    return subprocess.run([sys.executable, "t.py"], cwd=kernel.folder, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("field", ['{os.environ["SOURCE"]}', "$SOURCE"])
def test_a_default_is_shown_and_exported_as_its_expression(kernel, field):
    assert f"env=HF_TOKEN={field}" in kernel.ok(f"%distributed config nprocs=1 env=HF_TOKEN={field}").out
    kernel.ok("os.environ['SOURCE'] = 'later'")
    assert kernel.ok("%%distributed\nprint(os.environ['HF_TOKEN'][::-1])").out == f"[rank 0] {TOKEN[::-1]}\n"
    assert f"env=HF_TOKEN={field}" in kernel.ok("%distributed status").out
    kernel.ok("%distributed export t.py -f")
    assert run_script(kernel, SOURCE="abc").stdout == "cba\n"


def test_the_script_fills_its_values_and_data_from_its_environment(kernel):
    kernel.ok("headers, config = {'Key': f'x {token}'}, types.SimpleNamespace(key=token.encode(), urls=[token + '/'])")
    kernel.ok("%%distributed nprocs=1 group=g env=AUTH='Bearer {token}'\npass")
    kernel.ok("%%distributed group=g\nseen = token, headers['Key'], config.key, config.urls\nrank and print(seen)")
    assert "set them first: AUTH" in kernel.ok("%distributed export t.py -f").err
    assert "set AUTH in the environment" in run_script(kernel).stderr
    assert run_script(kernel, AUTH="Bearer t", RANK="1").stdout == "('t', 'x t', b't', ['t/'])\n"


def test_a_token_that_a_program_typed_is_known_by_its_name(kernel):
    kernel.ok("get_ipython().run_line_magic('distributed', f'config nprocs=1 env=HF_TOKEN={token} env=MODE=fast')")
    kernel.ok("%%distributed\nprint(len(os.environ['HF_TOKEN']), os.environ['MODE'])")
    assert "env=MODE=fast" in kernel.ok("%distributed status\n%distributed export t.py -f").out
    assert run_script(kernel, HF_TOKEN="abc").stdout == "3 fast\n"


@pytest.mark.parametrize("value", ["{token}", "RANK={token}", "A={int(token)}", "A={os.environ[token]}"])
def test_a_refusal_quotes_the_expression(kernel, value):
    kernel.fails(f"%%distributed nprocs=1 env={value}\npass", "UsageError", value.rpartition("=")[2])


def test_a_job_and_a_cold_start_keep_it_to_themselves(kernel):
    kernel.ok("%distributed config nprocs=1 standby=on")
    kernel.ok("%%distributed\nimport psutil")
    kernel.ok("%%distributed env=A={token}\nimport psutil")
    assert "the variable A had changed" in kernel.ok("%distributed status").out
    kernel.ok("%%distributed background=j env=A={token} logs=logs\nimport time\nprint('up')\ntime.sleep(600)")
    processes = kernel.processes()
    assert any(one.environ().get("A") == TOKEN for one in processes)
    assert TOKEN not in repr([one.cmdline() for one in processes])
    kernel.ok("%distributed jobs\n%distributed stop j\n%distributed stop")


def test_a_runs_record_has_no_text_that_came_from_elsewhere(kernel):
    (kernel.folder / "service.py").write_text("TABLE = {}")
    kernel.ok("""
        import argparse, dataclasses, pathlib, service, xeus_distributed
        @dataclasses.dataclass
        class Config:
            rate: float
            url: str
        url, headers = f"https://example.org/?sig={token}", {"Accept": f"Bearer {token}"}
        by_key, parsed, service.TABLE[token] = {token: 1}, argparse.Namespace(**{token: 1}), 1
        items = [token, "typed", {token: [url]}, Config(0.5, url), pathlib.Path(token), token.encode()]
        texts = [token]
    """)
    reads = "url, headers, by_key, parsed, service, xeus_distributed.report(loss=1);"
    kernel.ok(f'%%distributed nprocs=1 args="--id {{token}} --rate 3" pull=size=len("{{token}}")\n{reads}')
    kernel.ok(f"get_ipython().run_cell_magic('distributed', f'nprocs=1 args={{token}} env=A={{token}}', {reads!r})")
    kernel.ok("%%distributed nprocs=1 each={texts} as=item\n" + reads)
    sweep = kernel.run(f"%%distributed nprocs=2 each=items as=item background=j gather=n\n{reads}\nn = 1 / (item == 0)")
    assert sweep.status == "ok"
    panel = kernel.run("%distributed attach j").panel
    assert "item='typed'" in panel and "item=Config(rate=0.5, url=…" in panel
    names = kernel.value("[run.name for run in xeus_distributed.runs()[:4]]")
    assert "--id {token} --rate 3" in kernel.ok(f"%distributed runs\n%distributed show {' '.join(names)}").saved_text
    kernel.ok("service.TABLE.clear()")


def test_an_exported_script_has_no_text_that_came_from_elsewhere(kernel):
    kernel.ok("headers = {'Accept': token}")
    kernel.ok('%%distributed nprocs=1 args="--id {token}"\nprint(len(headers["Accept"]))')
    said = kernel.ok("%distributed export t.py -f").err
    assert "filled into args=" in said and "t_data.pkl holds texts that no cell spells out, in `headers`" in said
    assert run_script(kernel).stdout == f"{len(TOKEN)}\n"
    kernel.ok("""
        import argparse, numpy, pathlib, torch
        a, b, c = argparse.Namespace(key=token), types.SimpleNamespace(key=token.encode()), pathlib.Path(token)
        d, e = {1: token, 2: range(1)}, {**dict.fromkeys(range(99)), token: 1}
        plain = torch.nn.Conv1d(1, 1, 1), numpy.zeros(9), argparse.Namespace(key="typed in a cell")
    """)
    for names in ("a, b, c", "d, e"):
        kernel.ok(f"%%distributed nprocs=1\nplain, {names};")
        said = kernel.ok("%distributed export t.py -f").err
        assert "`plain`" not in said and all(f"`{name}`" in said for name in names.split(", "))
    assert (kernel.folder / "t_data.pkl").stat().st_mode & 0o777 == 0o600
    (kernel.folder / "t_data.pkl").unlink()
