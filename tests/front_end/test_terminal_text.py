"""What a job wrote, or is called, reaches a terminal as text."""

import re

from ..support import jobs

CODES = "\x1b]0;title\x07\x1b[2J\x9b2J\x1bc"
SPELLED_OUT = r"\x1b]0;title\x07"


def controls_in(text):
    return re.findall(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]", text)


def test_a_jobs_error_and_output_keep_only_the_outputs_colours(xkernel):
    xkernel.ok("%distributed config nprocs=1")
    xkernel.run(f"""
        %%distributed background=j
        print("\\x1b[32mgreen" + {CODES!r})
        display({{"text/plain": {CODES!r} + "\\r"}}, raw=True)
        raise ValueError("\\x1b[31mred\\rover" + {CODES!r})
    """)
    jobs.wait_for_state(xkernel, "j", "failed")
    logs = jobs.terminal(xkernel.state, "logs", "j")
    assert controls_in(logs.stdout) == ["\x1b[32m"] and logs.stdout.count(SPELLED_OUT) == 2
    texts = [jobs.terminal(xkernel.state, *words).stdout for words in (["jobs"], ["stop", "j"])]
    for text in (*texts, logs.stderr, xkernel.ok("%distributed jobs").out, xkernel.ok("%distributed stop j").out):
        assert rf"red\x0dover{SPELLED_OUT}" in text and not controls_in(text)


def test_names_and_paths_are_spelled_out(tmp_path):
    state = tmp_path / CODES
    (state / "xeus-distributed" / "a\x9bb").mkdir(parents=True)
    (state / "xeus-distributed" / "a\x9bb" / "job.json").touch()
    for words in (["jobs"], ["logs", "a\x9bb"], ["stop", "a\x9bb"], ["stop", CODES], ["forget", "a\x9bb"]):
        result = jobs.terminal(state, *words)
        assert r"a\x9bb" in result.stdout + result.stderr and not controls_in(result.stdout + result.stderr)


def test_status_spells_out_a_default(xkernel):
    cell = xkernel.ok(f"codes = {CODES!r}\n%distributed config args='-x {{codes}}'\n%distributed status")
    assert cell.out.count(SPELLED_OUT) == 2 and not controls_in(cell.out)
