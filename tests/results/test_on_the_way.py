"""Results that a rank has made reach the notebook or stay recoverable, whatever happens between packing and binding."""

import os
import signal

import pytest

from ..support.jobs import WAIT_FOR
from ..support.kernel import wait_until

D = "%%distributed nprocs=2"


@pytest.mark.parametrize(
    "ending",
    [
        "(wait_for('leaving'), 1 / 0) if rank else atexit.register(lambda: (open('leaving', 'w'), time.sleep(600)))",
        "rank or atexit.register(os.kill, os.getpid(), 9)",
        "rank or atexit.register(os.abort)",
    ],
)
def test_results_outlast_what_happens_in_the_clean_up(kernel, ending):
    kernel.ok(f"{WAIT_FOR}import atexit")
    (kernel.folder / "leaving").unlink(missing_ok=True)
    kernel.fails(f"{D} pull=x\nx = [rank]\n{ending}", "RankError", "%distributed recover")
    assert "as rank 0 had it" in kernel.ok("%distributed recover\nassert x == [0]").out


@pytest.mark.parametrize("group", ["none", "g"])
@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "del x; 1 / 0", "os._exit(0)"])
def test_a_rank_that_has_finished_stands_in_for_the_one_that_owes_the_pull(xkernel, group, ending):
    xkernel.ok(WAIT_FOR)
    (xkernel.folder / "go").unlink(missing_ok=True)
    cell = xkernel.start(f"""
        {D} group={group} pull=x
        table = [10, 20]
        class Result:
            def value(self): return table[self.rank]
        x = Result(); x.rank = rank
        if rank == 0:
            wait_for("go"); {ending}
    """).until_shown("done")
    (xkernel.folder / "go").touch()
    assert "%distributed recover" in cell.finish().text
    assert "as rank 1 had it" in xkernel.ok("%distributed recover\nassert x.value() == 20").out


def test_a_rank_that_keeps_a_spare_has_flushed_its_files_and_frees_its_peers(xkernel):
    cell = xkernel.ok(f"""
        {D} pull=x
        import os, time
        class Noisy:
            def __del__(self): "RANK" in os.environ and print("freed")
        x = Noisy()
        if rank: (file := open("message", "w")).write("hello")
        while not rank and not (os.path.exists("message") and os.path.getsize("message")): time.sleep(0.01)
    """)
    assert cell.lines == ["[rank 0] freed", "[rank 1] freed"]
    code = f"{D} init=gloo pull=y\nimport torch\ny = [1]\nrank or torch.distributed.barrier()"
    xkernel.fails(code, "RankError", "rank 1", "%distributed recover")


def test_a_trial_whose_other_rank_fails_keeps_what_its_first_made(kernel):
    kernel.ok(f"{WAIT_FOR}import atexit\nitems = [0, 1]")
    code = """
        %%distributed nprocs=1 per_trial=2 each=items as=item gather=x
        x = (item, rank)
        if item and rank: wait_for("left"); 1 / 0
        if item: atexit.register(open, "left", "w")
    """
    kernel.fails(code, "RankError", "trial 1", "%distributed recover")
    kernel.ok("%distributed recover\nassert x == [(0, 0), (1, 0)]")
    dying = "x = rank\natexit.register(open, 'ended', 'w') if rank else (wait_for('ended'), os.abort())"
    kernel.fails(f"%%distributed nprocs=1 per_trial=2 each=[0] as=item gather=x\n{dying}", "RankError")
    kernel.ok("%distributed recover\nassert x == [1]\nos.remove('ended')")


@pytest.mark.parametrize("options", ["pull=x", "group=g pull=x", "each=items as=item gather=x"])
def test_a_stop_while_the_results_are_rebuilt_leaves_them_recoverable(kernel, options):
    kernel.ok(f"""{WAIT_FOR}
items = [0]
def arrive():
    if "RANK" not in os.environ:
        print("rebuilding", flush=True); wait_for("go")
    return "whole"
class Slow:
    def __reduce__(self): return arrive, ()
""")
    (kernel.folder / "go").unlink(missing_ok=True)
    cell = kernel.start(f"{D} {options}\nx = Slow()").until_shown("rebuilding")
    os.kill(kernel.pid, signal.SIGINT)
    assert cell.finish().ename == "KeyboardInterrupt" and "%distributed recover" in cell.text
    (kernel.folder / "go").touch()
    kernel.ok("%distributed recover\nassert x in ('whole', ['whole'])")


FRAGILE = """
import os
items = [1, 2]
def rebuild(number):
    assert os.path.exists("mended"), "not yet"
    return number
class Fragile:
    def __init__(self, number): self.number = number
    def __reduce__(self): return rebuild, (self.number,)
"""


def test_recover_tries_again_once_the_cause_is_mended(xkernel):
    xkernel.ok(FRAGILE)
    xkernel.fails(f"{D} pull=x\nx = Fragile(3)", "RankError", "not yet")
    assert "not yet" in xkernel.ok("%distributed recover").out
    (xkernel.folder / "mended").touch()
    xkernel.ok("%distributed recover\nassert x == 3\nos.remove('mended')")


def test_a_sweep_keeps_the_number_beside_a_value_that_cannot_be_rebuilt(xkernel):
    xkernel.ok(FRAGILE)
    code = f"{D} each=items as=item gather=x,score\nx, score = Fragile(item), item / 2"
    xkernel.fails(code, "RankError", "trial 0 finished", "%distributed recover")
    assert xkernel.value("score, [type(one).__name__ for one in x]") == ([0.5, 1], ["RankError"] * 2)
    (xkernel.folder / "mended").touch()
    xkernel.ok("%distributed recover\nassert (x, score) == ([1, 2], [0.5, 1])\nos.remove('mended')")


WAYS_TO_IMPORT = {
    "on_path": "sys.path.insert(0, 'hidden'); from on_path.part import Thing",
    "path_put_back": "sys.path.append('hidden'); from path_put_back.part import Thing; sys.path.pop()",
    "temporary": "folder = tempfile.TemporaryDirectory(); shutil.copytree('hidden', folder.name, dirs_exist_ok=True)\n"
    "sys.path.append(folder.name); from temporary.part import Thing",
}


@pytest.mark.parametrize("name", WAYS_TO_IMPORT)
def test_a_value_comes_back_with_a_module_that_only_the_rank_could_import(own_kernel, name):
    package = own_kernel.folder / "hidden" / name
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("import beside")
    (package / "part.py").write_text("import beside\nclass Thing:\n    def value(self): return beside.VALUE")
    (package.parent / "beside.py").write_text("VALUE = 7")
    own_kernel.ok(f"{D} pull=x\nimport shutil, sys, tempfile\n{WAYS_TO_IMPORT[name]}\nx = Thing()")
    assert own_kernel.value("x.value()") == 7
    assert own_kernel.ok(f"{D}\nprint(x.value())").lines == ["[rank 0] 7", "[rank 1] 7"]


def test_a_module_that_was_loaded_from_its_file_comes_back_and_a_namesake_is_not_taken(own_kernel):
    kernel, thing = own_kernel, "class Thing:\n    whose = {!r}"
    (kernel.folder / "hidden").mkdir()
    (kernel.folder / "hidden" / "twin.py").write_text(thing.format("rank's"))
    (kernel.folder / "twin.py").write_text(thing.format("notebook's"))
    kernel.ok(f"""
        {D} pull=x
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("by_hand", "hidden/twin.py")
        spec.loader.exec_module(sys.modules.setdefault("by_hand", importlib.util.module_from_spec(spec)))
        x = sys.modules["by_hand"].Thing()
    """)
    assert kernel.value("x.whose") == "rank's"
    code = f"{D} pull=y\nimport sys\nsys.path.insert(0, 'hidden')\ny = __import__('twin').Thing()"
    kernel.ok(code)
    kernel.ok('import twin\nassert (y.whose, twin.Thing.whose) == ("rank\'s", "notebook\'s")')
    assert kernel.ok(f"{D}\nprint(y.whose)").out.count("rank's") == 2


def test_trials_keep_their_own_modules_of_one_name_and_one_that_cannot_be_imported_costs_no_other(own_kernel):
    for folder, text in {
        "a": "VALUE = 1",
        "b": "VALUE = 2",
        "c": "import os, sys\n'RANK' in os.environ or sys.exit(2)",
    }.items():
        (own_kernel.folder / folder).mkdir()
        (own_kernel.folder / folder / "net.py").write_text(f"{text}\nclass Net:\n    def get(self): return VALUE")
    cell = "import sys\nsys.path.insert(0, folder)\nfrom net import Net\nnet, name = Net(), folder"
    own_kernel.fails(f"{D} each=list('abc') as=folder gather=net,name\n{cell}", "RankError", "trial 2 finished")
    assert own_kernel.value("net[0].get(), net[1].get(), name") == (1, 2, ["a", "b", "c"])


def test_a_restart_does_not_push_out_a_finished_result(xkernel):
    cell = "import atexit, os\nw = 'whole'\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '1': w = 'part'; 1 / 0\n"
    xkernel.fails(f"{D} restarts=1 pull=w\n{cell}rank and atexit.register(os.abort)", "RankError")
    xkernel.ok("%distributed recover\nassert w == 'whole'")


@pytest.mark.slow
def test_a_model_with_its_own_code_comes_back(xkernel):
    (folder := xkernel.folder / "remote_model").mkdir()
    (folder / "config.json").write_text(
        '{"model_type": "tiny", "auto_map": {"AutoConfig": "tiny.Config", "AutoModel": "tiny.Model"}}'
    )
    (folder / "tiny.py").write_text(
        "import torch, transformers\nclass Config(transformers.PretrainedConfig):\n    model_type = 'tiny'\n"
        "class Model(transformers.PreTrainedModel):\n    config_class = Config\n    def __init__(self, config):\n"
        "        super().__init__(config)\n        self.layer = torch.nn.Linear(2, 1)\n        self.post_init()\n"
    )
    xkernel.ok(f"""
        %%distributed nprocs=1 pull=model env=HF_MODULES_CACHE="{xkernel.folder}/modules"
        from transformers import AutoConfig, AutoModel
        config = AutoConfig.from_pretrained("remote_model", trust_remote_code=True)
        model = AutoModel.from_config(config, trust_remote_code=True)
    """)
    xkernel.ok("model.save_pretrained('saved')\nassert model.layer.weight.shape == (1, 2)")
    assert xkernel.value("type(model).__module__").startswith("transformers_modules.")


def test_values_in_a_ranks_temporary_files_come_back(xkernel):
    xkernel.ok("""
        import datasets, numpy, tempfile
        datasets.disable_caching()
        datasets.Dataset.from_dict({"n": [1, 2, 3, 4]}).save_to_disk("rows")
        rows = datasets.load_from_disk("rows")
    """)
    xkernel.ok(f"""
        {D} gather=part,array
        part = rows.shard(2, rank, contiguous=True).map(lambda row: {{"n": 10 * row["n"]}})
        file = tempfile.NamedTemporaryFile(dir=".")
        array = numpy.memmap(file.name, "i4", "w+", shape=2); array[:] = rank
    """)
    assert xkernel.value("[list(one['n']) for one in part]") == [[10, 20], [30, 40]]
    assert xkernel.value("[one.tolist() for one in array]") == [[0, 0], [1, 1]]


def test_a_display_that_cannot_be_shown_costs_no_group(kernel):
    kernel.ok(f"{D} group=g\nkept = 1")
    kernel.fails(f"{D} group=g\ndisplay(42, raw=True)", "RankError", "data must be a dict")
    kernel.ok("get_ipython().display_pub.publish = None")
    cell = kernel.run(f"{D} group=g\ndisplay('unseen')\nprint(kept)")
    kernel.ok("del get_ipython().display_pub.publish")
    assert cell.err.count("could not be shown") == 1 and cell.lines == ["[rank 0] 1", "[rank 1] 1"]
    kernel.ok("%distributed stop")


def test_a_broken_stdout_in_the_notebook_costs_no_result(own_kernel):
    own_kernel.ok("import io, sys\nreal, sys.stdout = sys.stdout, io.StringIO()\nsys.stdout.close()")
    own_kernel.start(f"{D} pull=x\nprint('lost')\nx = 1\nopen('ran', 'w')")
    wait_until((own_kernel.folder / "ran").exists, 30)
    own_kernel.ok("sys.stdout = real\nassert x == 1")
