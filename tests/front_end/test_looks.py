"""What a cell leaves out or joins, so that it reads no worse than a plain cell."""

import re
import textwrap

from ..support.jobs import MEET, wait_for_state

D = "%%distributed nprocs=2"
TRAINER = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 16
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2))
def train():
    settings = TrainingArguments(
        "out", max_steps=4, logging_steps=1, eval_strategy="steps", eval_steps=2, use_cpu=True, report_to=[],
        save_strategy="no",
    )
    return Trainer(model, settings, train_dataset=rows, eval_dataset=rows).train()
"""


def test_a_trainer_shows_one_result_and_a_table_and_its_log_keeps_the_rest(xkernel):
    xkernel.ok(TRAINER)
    cell = xkernel.ok(f"{D} logs=logs\ntrain()")
    assert cell.out == "" and cell.saved_text.count("TrainOutput") == 1 and "[ranks 0-1] TrainOutput" in cell.saved_text
    table = [line.split() for line in cell.panel.splitlines()[-3:]]
    assert table[0] == ["step", "loss", "eval_loss"] and [row[0] for row in table[1:]] == ["2", "4"]
    charts = [line.split()[0] for line in cell.panel.splitlines() if "at step" in line]
    assert charts[:2] == ["loss", "eval_loss"] and cell.panels[-1]["text/html"].count("<img") == len(charts) - 1
    assert (xkernel.folder / "logs" / "rank-0.stdout").read_text().count("'grad_norm'") == 4
    plain = xkernel.ok(f"{D} view=plain\ntrain()")
    assert plain.out.count("'grad_norm'") == 4 and plain.saved_text.count("TrainOutput") == 2


def test_losses_and_rewards_come_first_among_too_many_charts(xkernel):
    report = "report(flat=1, **{f'm{n}': step for n in range(20)}, reward=step, loss=2)"
    lines = xkernel.ok(f"{D}\nfrom xeus_distributed import report\nfor step in range(2): {report}").panel.splitlines()
    assert [line.split()[0] for line in lines if "at step" in line][:3] == ["reward", "loss", "m0"]


def test_a_failure_in_a_library_shows_the_users_lines_and_the_error_once(xkernel):
    xkernel.ok("import json, xeus_distributed\ndef read(file):\n    return json.load(file)")
    cell = xkernel.fails(f"{D}\nread(__import__('io').StringIO('x'))", "RankError", "return json.load(file)")
    assert "… 3 frames in Python" in cell.traceback and cell.traceback.count("Expecting value: line 1") == 1
    assert "in raw_decode" in cell.traceback and "in loads" not in cell.traceback
    assert "in loads" in xkernel.value("__import__('sys').last_value.remote_traceback")


def test_the_panel_agrees_with_the_text_about_who_failed(xkernel):
    cell = xkernel.fails(
        f"{D} init=gloo\nimport os, time, torch.distributed as d\nif rank: time.sleep(2.1); os._exit(3)\nd.barrier()",
        "RankError",
        "rank 0 only stopped because rank 1 failed",
    )
    assert "1 failed, 1 stopped" in cell.panel


def test_a_failed_map_names_every_rank_and_says_once_how_to_go_on(xkernel):
    code = f"{D}\nimport xeus_distributed\nxeus_distributed.map(lambda n: 1 / (n - 3), range(9))"
    cell = xkernel.fails(code, "RankError", "RankError: ranks 0-1 failed")
    assert cell.traceback.count("resume=True") == 1 and "contextlib" not in cell.traceback


def test_evaluations_at_one_step_and_a_second_training_are_not_averaged(xkernel):
    cell = xkernel.ok(f"""
        {D}
        from xeus_distributed import report
        for base in (10, 20):
            for step in (1, 2):
                report(step, loss=base + step + 2 * rank)
            report(2, eval_loss=base / 10)
    """)
    assert [line.split() for line in cell.panel.splitlines()[-2:]] == [["2", "13", "1"], ["2", "23", "2"]]
    assert cell.panels[-1]["text/html"].count("g opacity") == 2
    assert "loss=22..24" in xkernel.ok("%distributed runs").saved_text


def test_a_short_training_shows_its_loss_and_what_is_no_number(xkernel):
    xkernel.ok(TRAINER)
    cell = xkernel.ok(f"""
        {D}
        settings = TrainingArguments("out", max_steps=2, use_cpu=True, report_to=[], save_strategy="no")
        trainer = Trainer(model, settings, train_dataset=rows)
        trainer.train()
        trainer.log({{"verdict": "overfit"}})
    """)
    assert "train_loss" in cell.panel and cell.out == "[rank 0] step 2: {'verdict': 'overfit'}\n"


def test_a_users_own_timings_are_shown_for_each_rank(xkernel):
    shown = xkernel.ok(f"{D}\n{{'mean_runtime': 90 + rank, 'tokens_per_second': 5 + rank}}").saved_text
    assert "[rank 0] {'mean_runtime': 90" in shown and "[rank 1] {'mean_runtime': 91" in shown


def test_ranks_with_one_error_each_show_their_own_cause(xkernel):
    code = f"""{D}
try:
    {{}}["label"] if rank else open("shard")
except Exception as error:{textwrap.indent(MEET, "    ")}
    raise RuntimeError("load failed") from error"""
    xkernel.fails(code, "RankError", "KeyError: 'label'", "FileNotFoundError", "ranks 0-1 failed: RuntimeError")


def test_a_job_that_left_only_saves_points_to_recover(xkernel):
    xkernel.ok("%%distributed nprocs=1 background=job pull=x\nx = 1\n1 / 0")
    assert "saves wait for recover" in wait_for_state(xkernel, "job", "failed")


def test_an_error_in_a_loaders_worker_stands_once_with_the_cells_name(xkernel):
    xkernel.ok("import torch\nclass Rows(list):\n    def __getitem__(self, index): raise ValueError('no such row')")
    cell = xkernel.fails(f"{D}\nlist(torch.utils.data.DataLoader(Rows([1]), num_workers=1))", "RankError")
    assert cell.traceback.count("ValueError: no such row") == 1 and "in _worker_loop" not in cell.traceback
    assert re.search(r"Cell In\[\d+\], line 3, in __getitem__", cell.traceback), cell.traceback
