"""What the notebook changed in modules, where the differential cases cannot show it: over time, and beside files."""

import os
from pathlib import Path

import pytest

from ..support.kernel import Kernel

MODULES = Path(__file__).parents[1] / "differential" / "modules"
PATH = {"PYTHONPATH": os.pathsep.join([str(MODULES / "own"), str(MODULES / "site-packages")])}
G = "%%distributed nprocs=2 group=g"


@pytest.fixture
def kernel():
    with Kernel(environment=PATH) as kernel:
        kernel.ok("import gadget, uses_gadget, threading\nfrom project import config")
        yield kernel


def test_what_was_changed_before_the_extension_loaded_arrives():
    command = ["python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    with Kernel("ipykernel", PATH, command=command) as kernel:
        kernel.ok("""
            import csv, gadget
            from project import config, registry
            def install():
                gadget.Widget.run = lambda self: "patched"
                config.set_lr(3)
            install()
            @registry.register
            def tiny(): pass
            config.OPTS["a"], gadget.LIMIT = 2, 5
            gadget.set_mode("fast"); gadget.Widget.register("large", 10); csv.field_size_limit(99)
            from gadget import unusual
            unusual.initialize(4); unusual.put(5)
        """)
        kernel.ok("config.NAME = 'same cell'\n%load_ext xeus_distributed")
        look = """(
            gadget.Widget().run(), config.LR, list(registry.MODELS), config.OPTS["a"], config.NAME, gadget.LIMIT,
            gadget.state(), gadget.Widget._kinds, csv.field_size_limit(), unusual.state(), unusual.take())""".replace(
            "\n", ""
        )
        kernel.ok(f"%%distributed nprocs=1 pull=seen\nseen = {look}")
        assert kernel.value("seen") == kernel.value(look)


def test_a_group_gets_each_change_once_and_the_last_one_wins(kernel):
    kernel.ok("config.LR = 2; work, gadget.work = gadget.work, lambda: note\nnote = 'first'")
    kernel.ok(f"{G}\nassert (config.LR, gadget.work()) == (2, 'first')\nconfig.LR = 5")
    kernel.ok("note = 'second'")
    kernel.ok(f"{G}\nassert (config.LR, uses_gadget.work()) == (5, 'second')")
    kernel.ok("config.LR = 2; gadget.work = work")
    kernel.ok(f"{G}\nassert (config.LR, gadget.work()) == (2, 'nothing')\nconfig.LR = 5")
    kernel.ok("config.LR = 1")
    kernel.ok(f"{G}\nassert config.LR == 1")


def test_a_dictionary_stays_one_for_a_module_and_a_name_that_reach_a_group_in_different_cells(kernel):
    kernel.ok("options = config.SHARED = {'lr': 1}")
    kernel.ok(f"{G}\nassert config.SHARED == {{'lr': 1}}")
    kernel.ok(f"{G}\nassert options is config.SHARED")


def test_a_connection_that_a_call_made_fails_with_the_cure_unless_the_cell_makes_it_again(kernel):
    kernel.ok("from gadget import unusual\nopen('data', 'w').write('online'); unusual.connect('data')")
    kernel.fails("%%distributed nprocs=1\nunusual.fetch()", "RankError", "`gadget.unusual._client`", "setup=")
    kernel.ok("%%distributed nprocs=1\nunusual.connect('data')\nassert unusual.fetch() == 'online'")


def test_notes_of_this_process_and_a_large_memo_stay_but_a_large_table_goes(kernel):
    kernel.ok("from gadget import unusual\nunusual.note(gadget); unusual.hook_forks()")
    kernel.ok("for number in range(6000): unusual.square(number), unusual.number_of(str(-number))")
    kernel.ok("""
        %%distributed nprocs=1
        assert unusual.note(config) == 1 and unusual.hook_forks() and not unusual._squares
        assert unusual.number_of("-5999") == 5999
    """)


def test_a_library_in_a_folder_is_forked_and_follows_edits_to_its_files_and_to_what_it_read(kernel):
    (package := kernel.folder / "large").mkdir()
    for number in range(30):
        (package / f"part{number}.py").write_text(f"SIZE = {number}")
    imports = "".join(f"from . import part{number}\n" for number in range(30))
    (package / "__init__.py").write_text(f"{imports}import os\nPID, MODE = os.getpid(), open('mode').read()")
    (kernel.folder / "mode").write_text("first")
    kernel.ok("import large, os")
    cell = "%%distributed nprocs=1\nprint(large.PID != os.getpid(), large.MODE, large.part1.SIZE)"
    assert kernel.ok(cell).out == "[rank 0] True first 1\n"
    (kernel.folder / "mode").write_text("second")
    assert kernel.ok(cell).out == "[rank 0] True second 1\n"
    (package / "part1.py").write_text("SIZE = 100")
    assert kernel.ok(cell).out == "[rank 0] True second 100\n"


def test_changes_reach_sweeps_jobs_and_restarts_and_an_inner_cell_brings_none(kernel):
    kernel.ok("config.LR = 2")
    kernel.ok("%%distributed nprocs=2 each=range(2) as=item gather=seen\nseen = config.LR")
    assert kernel.value("seen") == [2, 2]
    job = """
        %%distributed nprocs=1 background=j restarts=1 pull=seen
        import os, time, xeus_distributed
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        is_done = False
        while not is_done:
            time.sleep(0.01); xeus_distributed.report()
        seen = config.LR, gadget.LIMIT
    """
    kernel.ok(job)
    kernel.ok("gadget.LIMIT = 7")
    kernel.fails(job, "UsageError", "`gadget.LIMIT`")
    kernel.ok("config.LR = 3")
    kernel.ok("%%distributed into=j\nis_done = config.LR > 0")
    kernel.ok("%distributed attach j")
    assert kernel.value("seen") == (2, 1)


def test_a_change_that_cannot_travel_stops_only_code_that_comes_to_it(kernel):
    kernel.ok("gadget.hook = threading.Lock()")
    kernel.ok("%%distributed nprocs=1\nassert uses_gadget.limit() == 1")
    kernel.fails("%%distributed nprocs=1\nuses_gadget.work()", "RankError", "`gadget.hook`", "setup=")
    kernel.ok("%%distributed setup=hook\ngadget.hook = threading.Lock().locked")
    kernel.ok("%%distributed nprocs=1\nassert gadget.work() is False")


def test_an_edit_to_a_library_that_the_cell_leaves_alone_imports_nothing(kernel):
    kernel.ok("import fractions\ngadget.hook = lambda: fractions.Fraction(1)\nconfig.LR = 2")
    kernel.ok("%%distributed nprocs=1\nimport sys\nassert not {'gadget', 'fractions', 'project'} & set(sys.modules)")


def test_an_edited_file_counts_beside_the_notebooks_changes(kernel):
    (file := kernel.folder / "settings.py").write_text("A = B = C = 1")
    kernel.ok("import settings\nsettings.A, settings.B = 2, 1")
    file.write_text("A = B = C = 30")
    assert kernel.ok("%%distributed nprocs=1\nprint(settings.A, settings.B, settings.C)").out == "[rank 0] 2 1 30\n"
    assert "settings.A" in kernel.ok("%distributed export script.py").err


def test_a_setup_sees_the_changes_before_it_and_those_after_it_win(kernel):
    kernel.ok("config.LR = 2")
    kernel.ok("%%distributed setup=double\nconfig.LR *= 2; config.NAME = 'set up'")
    kernel.ok("config.NAME = 'later'")
    assert kernel.ok("%%distributed nprocs=1\nprint(config.LR, config.NAME)").out == "[rank 0] 4 later\n"


def test_a_failed_import_shows_no_frame_of_ours_and_a_dropped_value_is_freed(kernel):
    (kernel.folder / "broken.py").write_text("1 / 0")
    shown = kernel.fails("import broken", "ZeroDivisionError").text
    assert "importlib" not in shown and "xeus_distributed" not in shown
    (kernel.folder / "holder.py").write_text("class Big: pass\nbig = Big()")
    kernel.ok("import holder, weakref\nwatch = weakref.ref(holder.big)\ndel holder.big\nassert watch() is None")


def test_a_cell_that_a_function_runs_sees_its_variables(kernel):
    kernel.ok("""
        lr = 1
        def uses_global(): return lr
        def launch(lr, count, body):
            get_ipython().run_cell_magic("distributed", "nprocs={count} gather=seen", body)
    """)
    kernel.ok("launch(2, 2, 'seen = lr')")
    assert kernel.value("seen, lr") == ([2, 2], 1)
    kernel.fails("launch(2, 1, 'seen = lr + uses_global()')", "UsageError", "`lr`", "`uses_global`")


@pytest.mark.parametrize("options", ["", "enqueue=True, mode='w', compression='gz'"])
def test_ranks_write_to_logurus_sinks(kernel, options):
    kernel.ok(f"from loguru import logger\nlogger.remove(); logger.add('run.log', format='{{message}}', {options})")
    kernel.ok("logger.info('notebook'); logger.complete();")
    for cell in ("from loguru import logger\nlogger.info('rank')", "logger.bind(a=1).info('rank')"):
        assert kernel.ok(f"%%distributed nprocs=2\n{cell}").err == ""
    assert (kernel.folder / "run.log").read_text().split() == ["notebook", *["rank"] * 4]


@pytest.mark.slow
def test_ranks_log_into_the_notebooks_mlflow_run_and_leave_it_open():
    with Kernel(environment={"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}) as kernel:
        kernel.ok(
            "import mlflow\nmlflow.set_tracking_uri('./runs'); mlflow.set_experiment('tune'); mlflow.start_run();"
        )
        kernel.ok("%%distributed nprocs=2\nif rank == 0: mlflow.log_metric('loss', 0.5)")
        kernel.ok("(run,) = mlflow.search_runs(search_all_experiments=True, output_format='list')")
        assert kernel.value("run.data.metrics, run.info.status") == ({"loss": 0.5}, "RUNNING")


@pytest.mark.slow
def test_what_was_built_for_one_process_is_set_up_again_or_refused():
    with Kernel(environment={"CUDA_VISIBLE_DEVICES": ""}) as kernel:
        kernel.ok("""
            import accelerate, copy, dataclasses, torch, transformers
            from sentence_transformers import SentenceTransformerTrainingArguments
            @dataclasses.dataclass
            class Scaled(transformers.TrainingArguments):
                def __post_init__(self):
                    super().__post_init__()
                    self.learning_rate *= 10 * self.world_size
            args, scaled = SentenceTransformerTrainingArguments("out"), Scaled("out", learning_rate=1)
            copied, state = copy.deepcopy(args), accelerate.PartialState()
            scaled.max_steps = 7
            model, loader = accelerate.Accelerator().prepare(torch.nn.Linear(1, 1), torch.utils.data.DataLoader([1, 2]))
        """)
        for pulled in ("scaled", "none"):
            kernel.ok(f"""
                {G} pull={pulled} push=scaled
                assert args.dataloader_drop_last and copied.dataloader_drop_last and state.num_processes == 2
                assert (scaled.learning_rate, scaled.max_steps, scaled.world_size) == (20, 7, 2)
                assert type(accelerate.Accelerator().prepare(model)).__name__ == "DistributedDataParallel"
            """)
        kernel.fails(f"{G}\nlist(loader)", "UsageError", "`loader`", "belongs to the process")


def test_changes_around_a_cell_that_a_plain_cell_runs_arrive(kernel):
    look = f"{G}\nprint(config.LR)"
    kernel.ok(look)
    assert kernel.ok(f"config.LR = 7\nget_ipython().run_cell({look!r})\nconfig.LR = 8").lines[0] == "[rank 0] 7"
    assert kernel.ok(look).lines[0] == "[rank 0] 8"
