"""A split cell as a cell: its options, its errors, what it says, its curves and its saves."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ..support.kernel import Kernel, wait_until
from .comparing import COMMON, HELPERS, compare

pytestmark = pytest.mark.splitting

ALWAYS = "%%distributed split=always nprocs=2\n"
LARGE = """
model = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
data = batches(*[8] * 5, shape=(32, 64, 64))
"""


def last(kernel, attribute):
    return kernel.value(f"xeus_distributed.last_run().{attribute}")


def test_it_is_a_plain_cell_with_a_value_an_error_and_magics(kernel):
    kernel.ok(f"{COMMON}model, data = mlp(), batches()")
    cell = kernel.ok(f"{ALWAYS}def twice(x):\n    return 2 * x\nfit(model, data)\nhere = %pwd\ntwice(21)")
    assert cell.of_type("execute_result")[0]["data"]["text/plain"] == "42" and not cell.panels
    assert cell.err == "[distributed] shared `model` over 2 processes: 100% of the arithmetic\n"
    assert kernel.value("_, here, len(xeus_distributed.last_run().ranks)") == (42, str(kernel.folder), 2)
    assert kernel.leftovers() == [] and not kernel.value("torch.distributed.is_initialized()")
    cell = kernel.fails(f"{ALWAYS}before = model(data[0][0])\nb'\\xff'.decode()", "UnicodeDecodeError", "decode()")
    assert "execution.py" not in cell.text and "kernel_state.py" not in cell.text
    # The helpers have gone, and the graph still works.
    kernel.ok("model.zero_grad()\nbefore.sum().backward()\nassert model[2].bias.grad.tolist() == [8] * 3")
    assert kernel.ok("%%distributed nprocs=1\nprint(twice(2))").out == "[rank 0] 4\n"
    assert last(kernel, "shared") is None


def test_options_that_make_no_sense_are_refused_by_name_or_ignored_as_defaults(xkernel):
    for option in ("pull=x", "group=g", "background=job", "hosts=a", "init=gloo", "timeout=5", "each=x as=y"):
        xkernel.fails(f"%%distributed split=on {option}\nx = 1", "UsageError", "cannot go with split=")
    xkernel.fails("%%distributed split=allways\nx = 1", "UsageError", "did you mean always?")
    xkernel.fails("%%distributed split=on\nawait x", "UsageError", "with xeus_distributed.split():")
    xkernel.ok("%distributed config nprocs=2 init=gloo group=g pull=y split=True")
    assert "nothing was shared" in xkernel.ok("%%distributed\nx = 1").err
    assert xkernel.value("x") == 1
    for line in ("split=off", "gather=x"):
        assert xkernel.ok(f"%%distributed {line} init=none\nprint(x := 2); y = 0").lines == ["[rank 0] 2", "[rank 1] 2"]


def test_only_calls_that_gain_are_shared_and_only_they_start_helpers(xkernel):
    cell, shared = compare(xkernel, "model, data = mlp(), batches()", "fit(model, data)", "split=on nprocs=2")
    assert (shared, len(xkernel.rank_pids())) == (0, 1) and "too small to gain" in cell.err
    cell, shared = compare(xkernel, LARGE, "fit(model, data)", "split=on nprocs=2")
    assert shared == pytest.approx(0.8) and "first call measures it" in cell.err
    cell, shared = compare(xkernel, LARGE, "fit(model, data[:2])", "split=on gpus=none")
    assert (shared, len(xkernel.rank_pids())) == (0, 1) and "nprocs=2 shares it" in cell.err


def test_frozen_weights_go_once(xkernel):
    xkernel.ok(f"{COMMON}{HELPERS}model = nn.Sequential(nn.Linear(6, 3000), nn.Linear(3000, 500), nn.Linear(500, 3))")
    xkernel.ok(f"""{ALWAYS}
from xeus_distributed.splitting.transport.link import Link
from unittest import mock
model[:2].requires_grad_(False)
with mock.patch.object(Link, "send", autospec=True, side_effect=Link.send) as send:
    fit(model, batches(*[8] * 6))
tensors = [tensor for call in send.call_args_list for tensors in call.args[2:] for tensor in tensors]
sent = sum(tensor.nbytes for tensor in tensors if tensor is not None)""")
    assert last(xkernel, "shared") == 1 and 1 < xkernel.value("sent / model[1].weight.nbytes") < 1.1


def test_a_later_check_that_fails_names_the_steps_in_doubt(xkernel):
    xkernel.ok(f"""{COMMON}
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x) * float(open("gain").read()) ** len(x)
model = Net(6, 3)
def change(step):
    with open("gain", "w") as file:
        file.write("1" if step < 6 else "0.9")""")
    cell = xkernel.ok(f"{ALWAYS}fit(model, batches(*[8] * 18), each=change)")
    assert "`model` has failed a later check" in cell.err and "steps 5 to 15 may differ" in cell.err


def test_a_block_in_a_script_that_imports_torch_inside_it(tmp_path):
    (tmp_path / "train.py").write_text("""
import xeus_distributed
with xeus_distributed.split(split="always", nprocs=2, store="store"):
    import torch
    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * gain
    model, gain = Net(2, 1), 3
    with xeus_distributed.split():
        model(torch.ones(5, 2)).sum().backward()
print(model.bias.grad.item(), xeus_distributed.last_run().shared)
""")
    result = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "15.0 1.0\n", result.stderr


def test_curves_are_drawn_and_a_dead_kernels_training_is_recovered():
    with Kernel("ipykernel") as kernel:
        kernel.ok(f"{COMMON}model, data = mlp(norm=True), batches()\ntoken = os.urandom(9).hex()")
        token = kernel.value("token").encode()
        loop = """
optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
for step in range({}):
    fit(model, data[:1], optimizer)
    xeus_distributed.report(step, loss=1 / (1 + step), length=len(token))"""
        # A cell of under two seconds lists no ranks in any case.
        cell = kernel.ok(f"{ALWAYS}{loop.format(3)}\nimport time; time.sleep(2)")
        assert "1 rank" not in cell.panels[-1]["text/plain"]
        assert "<img" in cell.panels[-1]["text/html"] and last(kernel, "metrics[2]['loss']") == pytest.approx(1 / 3)
        assert kernel.value("[run.state for run in xeus_distributed.runs()]") == ["done"]
        kernel.ok(f"{COMMON}model, data = mlp(norm=True), batches()")
        kernel.start(ALWAYS.replace("\n", " autosave=0.005") + loop.format(10**9))
        wait_until(lambda: list(kernel.state.glob("*/*/saves/save.*")))
        kernel.restart()
        wait_until(lambda: not kernel.leftovers(), what="the helpers to end")
        assert not any(token in path.read_bytes() for path in kernel.state.rglob("*") if path.is_file())
        kernel.ok("%distributed recover\nrecovered = model.state_dict()")
        steps = kernel.value("int(next(iter(optimizer.state.values()))['step'])")
        kernel.ok(f"{COMMON}model, data, token = mlp(norm=True), batches(), ''{loop.format(steps)}")
        kernel.ok("torch.testing.assert_close(recovered, model.state_dict(), rtol=1e-9, atol=1e-9)")


def test_an_autosave_comes_while_the_cell_does_other_work():
    with Kernel() as kernel:
        kernel.ok(f"{COMMON}import time\nmodel, data = mlp(), batches()")
        kernel.start("%%distributed split=on autosave=0.05\nfit(model, data)\ntime.sleep(600)")
        wait_until(lambda: list(kernel.state.glob("*/*/saves/save.*")))
        kernel.restart()
        assert "step 4" in kernel.ok("%distributed recover").text


def test_the_last_save_has_the_weights_that_the_cell_loaded_after_its_last_step():
    with Kernel() as kernel:
        kernel.ok(f"{COMMON}import glob, time\nmodel, data = mlp(), batches()")
        kernel.ok(f"""
            %%distributed split=on autosave=0.02
            best = copy.deepcopy(model.state_dict())
            fit(model, data)
            while not glob.glob({f"{kernel.state}/*/*/saves/save.*"!r}):
                time.sleep(0.05)
            model.load_state_dict(best)""")
        expected = kernel.value("model[0].weight.tolist()")
        kernel.restart()
        kernel.ok("%distributed recover")
        assert kernel.value("model[0].weight.tolist()") == expected


@pytest.mark.parametrize("ending", ["", "1 / 0"])
def test_a_long_cell_on_default_settings_is_saved_at_its_end_and_recover_keeps_newer_work(ending):
    with Kernel() as kernel:
        kernel.ok(setup := f"{COMMON}import time\nmodel, data = mlp(), batches()")
        kernel.run(f"%%distributed split=on\nfit(model, data)\ntime.sleep(10)\n{ending}")
        expected = kernel.value("model[0].weight.tolist()")
        kernel.restart()
        kernel.ok(f"{setup}\nfit(model, data * 2)\nnewer = model\n%distributed recover")
        assert kernel.value("model[0].weight.tolist(), before_recover['model'] is newer") == (expected, True)


def test_a_failed_cell_says_that_a_functions_model_is_saved():
    with Kernel() as kernel:
        kernel.ok(f"{COMMON}import time\nmodel = mlp()")
        cell = "%%distributed split=on autosave=0.001\n"
        train = "def train(net):\n    for _ in range(3): time.sleep(0.1), fit(net, batches())\n    1 / 0\n"
        assert kernel.fails(f"{cell}{train}train(model)", "ZeroDivisionError").advice == []
        (block,) = kernel.fails(f"{cell}train(mlp())", "ZeroDivisionError").advice
        assert "`net`" in block["text/plain"]
        kernel.ok("%distributed recover\nassert net is not model")


def test_a_second_recover_takes_the_split_cell_that_ran_after_the_first():
    cell = "%%distributed split=on\nfit(model, data)\nlog.rows.append(0)\ntime.sleep(10)"
    with Kernel() as kernel:
        kernel.ok(f"{COMMON}import time\nmodel, data = mlp(), batches()\nclass Log: pass")
        kernel.ok("log = Log()\nlog.rows, log.file = [], open('log', 'w')")
        kernel.ok(cell)
        assert "`log` was not saved" in kernel.ok("%distributed recover").text
        kernel.ok(cell)
        expected = kernel.value("model[0].weight.tolist()")
        assert "before_recover" not in kernel.ok("%distributed recover").text
        assert kernel.value("model[0].weight.tolist()") == expected


def test_the_scores_of_folds_are_saved_when_no_model_is_left():
    with Kernel() as kernel:
        kernel.ok(f"{COMMON}import time\ndef score():\n    fit(mlp(), batches())\n    return time.sleep(5) or 1")
        kernel.ok("%%distributed split=on\nscores = {}\nfor fold in range(2):\n    scores[fold] = score()")
        kernel.restart()
        kernel.ok("%distributed recover")
        assert kernel.value("scores") == {0: 1, 1: 1}


def test_an_error_in_a_steps_closure_leaves_the_step_before_it():
    with Kernel() as kernel:
        kernel.ok(f"{COMMON}import glob\nmodel = mlp()\noptimizer = torch.optim.Adam(model.parameters())")
        cell = f"""%%distributed split=on autosave=0.02
left = 5
while True:
    left -= bool(glob.glob({f"{kernel.state}/*/*/saves/save.*"!r}))
    optimizer.step(lambda: (model(torch.ones(4, 6)).sum() * (1 / left)).backward())"""
        kernel.fails(cell, "ZeroDivisionError")
        steps = kernel.value("int(optimizer.state[model[0].weight]['step'])")
        kernel.restart()
        assert f"had it at step {steps}." in kernel.ok("%distributed recover").text


def _kill_and_recover(kernel, setup, loop, setup_again=None, saves=1):
    kernel.ok(COMMON + setup)
    kernel.start(ALWAYS.replace("\n", " autosave=0.02\n") + loop)
    seen = set()
    wait_until(lambda: seen.update(kernel.state.glob("*/*/saves/save.*")) or len(seen) >= saves)
    kernel.restart()
    kernel.ok(COMMON + (setup_again or setup))


@pytest.mark.parametrize("earlier", ["", "fit(mlp(), batches())"])
def test_updates_by_hand_are_autosaved(earlier):
    loop = f"""{earlier}
while True:
    model(torch.ones(4, 6)).square().mean().backward()
    for weight in model.parameters():
        weight.data -= 0.01 * weight.grad
        weight.grad = None"""
    with Kernel() as kernel:
        _kill_and_recover(kernel, "model = mlp()", loop, saves=3)
        untrained = kernel.value(error := "model(torch.ones(1, 6)).square().mean().item()")
        assert int(re.search(r"at step (\d+)", kernel.ok("%distributed recover").text)[1]) > 4
        assert kernel.value(error) < untrained


def test_an_autosave_has_the_state_of_a_turns_start_and_not_one_that_the_loop_sets_for_a_while():
    loop = """while True:
    first.requires_grad_(True), last.requires_grad_(False)
    last(first(x)).square().mean().backward(), of_first.step()
    first.requires_grad_(False), last.requires_grad_(True)
    last(first(x)).square().mean().backward(), of_last.step()
    first.is_swapped = True
    with torch.no_grad():
        first(x)
    first.is_swapped = False"""
    setup = """first, last, x = mlp(6, 6), mlp(), torch.ones(4, 6)
of_first, of_last = (torch.optim.Adam(part.parameters()) for part in (first, last))"""
    with Kernel() as kernel:
        _kill_and_recover(kernel, setup, loop, saves=2)
        kernel.ok("%distributed recover")
        assert kernel.value("first.is_swapped, first[0].weight.requires_grad") == (False, True)


def test_the_save_after_an_error_has_the_variables_of_the_function_that_failed():
    with Kernel() as kernel:
        kernel.ok(f"""{COMMON}import glob
def main():
    student, history = mlp(), []
    best, optimizer = copy.deepcopy(student.state_dict()), torch.optim.Adam(student.parameters())
    while not glob.glob({f"{kernel.state}/*/*/saves/save.*"!r}):
        student(torch.ones(4, 6)).sum().backward(), optimizer.step(), history.append(0)
    history.append("last"), 1 / 0""")
        kernel.fails("%%distributed split=on autosave=0.02\nmain()", "ZeroDivisionError")
        kernel.restart()
        kernel.ok("%distributed recover")
        assert kernel.value("history[-1], best.keys() == student.state_dict().keys()") == ("last", True)


@pytest.mark.parametrize("model", ["llama()", "with_lora(base := llama())"])
def test_a_trainers_own_model_gets_the_recovered_weights(model):
    setup = f"""import sys
sys.path.append({str(Path(__file__).parents[2])!r})
from tests.splitting.language import *
trainer = Trainer({model}, settings(max_steps=10**6), train_dataset=texts(8), data_collator=padded)
loss = lambda batch=padded(texts(8)): trainer.model.eval()(**batch).loss.item()"""
    with Kernel() as kernel:
        _kill_and_recover(kernel, setup, "trainer.train()")
        untrained = kernel.value("loss()")
        if "base" not in model:
            assert "`folds` too" in kernel.ok("folds = [trainer.model]\n%distributed recover\ndel folds").text
            assert kernel.value("loss()") == untrained
        cell = kernel.ok("%distributed recover model" if "base" not in model else "%distributed recover")
        assert "`trainer.model` has the recovered weights too" in cell.text and "create it again" not in cell.text
        assert kernel.value("loss()") != untrained


KERAS = """os.environ["KERAS_BACKEND"] = "torch"
import keras
torch.set_default_dtype(torch.float32), keras.utils.set_random_seed(0)
x, y = np.ones((8, 6)), np.zeros((8, 3))
def largest(truth, guess):
    return keras.ops.max(guess)
class Steady(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.01
"""
KERAS_MODEL = """base = keras.Sequential([keras.Input((6,)), keras.layers.Dense(4)])
model = keras.Sequential([base, keras.layers.Dense(3)])
model.compile(keras.optimizers.Adam({rate}), "mse", metrics=[largest])"""


@pytest.mark.parametrize(("rate", "is_made_again"), [("0.01", True), ("0.01", False), ("Steady()", True)])
def test_keras_is_autosaved_with_its_optimizer(rate, is_made_again):
    """Keras cannot archive a schedule that has no `get_config`."""
    setup, error = KERAS + KERAS_MODEL.format(rate=rate), "model.evaluate(x, y, verbose=0)[0]"
    with Kernel() as kernel:
        kernel.ok(COMMON + setup)
        untrained = kernel.value(error)
        _kill_and_recover(kernel, setup, "model.fit(x, y, 4, 10**9, verbose=0)", setup if is_made_again else KERAS)
        kernel.ok("%distributed recover")
        assert kernel.value(error) < untrained and kernel.value("int(model.optimizer.iterations)") > 0
        assert not is_made_again or kernel.value("model.layers[0] is base")
        if rate != "Steady()":
            kernel.ok("model.fit(x, y, verbose=0)\nsteps = int(model.optimizer.iterations)\n%distributed recover model")
            assert kernel.value("int(before_recover['model'].optimizer.iterations) == steps")


def test_each_optimizer_of_a_keras_gan_is_recovered():
    setup = f"""{KERAS}
class Pair(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts, self.built = [keras.Sequential([keras.Input((6,)), keras.layers.Dense(6)]) for _ in "ab"], True
    def compile(self, of_first, of_last):
        super().compile()
        self.of_first, self.of_last = of_first, of_last
    def train_step(self, batch):
        self.zero_grad(), self.parts[1](self.parts[0](batch[0])).square().mean().backward()
        for part, optimizer in zip(self.parts, (self.of_first, self.of_last)):
            with torch.no_grad():
                optimizer.apply([weight.value.grad for weight in part.trainable_weights], part.trainable_weights)
        return {{}}
model = Pair()
model.compile(keras.optimizers.Adam(), keras.optimizers.Adam())"""
    with Kernel() as kernel:
        _kill_and_recover(kernel, setup, "model.fit(x, y, 4, 10**9, verbose=0)")
        kernel.ok("%distributed recover")
        assert kernel.value("int(model.of_first.iterations) == int(model.of_last.iterations) > 0")


def test_a_call_that_cannot_be_done_again_exactly_says_so(xkernel):
    xkernel.ok(f"{COMMON}{HELPERS}model, [(x, y)] = mlp(), batches(8)")
    cell = xkernel.ok(f"{ALWAYS}out = model(x)\nkill_helper()\nmodel[0].weight.data.mul_(2)\nout.sum().backward()")
    assert "this step's gradients may differ" in cell.err


def test_a_cell_that_shares_nothing_says_so_while_it_runs(own_kernel):
    own_kernel.ok(
        f"import os\nos.environ['KERAS_BACKEND'] = 'jax'\nimport keras\n{COMMON}model, data = mlp(), batches()"
    )
    cell = own_kernel.start("%%distributed split=on nprocs=2\nwhile True:\n    fit(model, data), keras.Model.fit")
    cell.until_shown("Keras runs on jax").until_shown("too small to gain")
    own_kernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt"


def test_a_trainer_that_is_refused_for_ranks_is_told_of_split(xkernel):
    xkernel.ok("import transformers\ntrainer = transformers.Trainer.__new__(transformers.Trainer)")
    xkernel.fails("%%distributed nprocs=2\ntrainer.train()", "UsageError", "write split=on")
