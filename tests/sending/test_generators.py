"""Random generators inside values: a seeded one moves on, and an unseeded one has a stream for each rank."""

import random
import re
from pathlib import Path

import pytest

from xeus_distributed import _core

HOLDERS = """
import random, numpy, torch
from numpy.random import SeedSequence, default_rng
class Slotted:
    __slots__ = ("state",)
    def __init__(self): self.state = numpy.random.RandomState(1)
class WithAttribute:
    rng = random.Random("two")
def closure(rng=default_rng(3)):
    return lambda: rng.random()
slotted, hidden, deep = Slotted(), closure(), {"a": [(torch.Generator().manual_seed(4), SeedSequence(5))]}
def draw():
    ((of_torch, sequence),) = deep["a"]
    numbers = slotted.state.normal(), WithAttribute.rng.random(), hidden(), default_rng(sequence.spawn(1)[0]).random()
    return [*map(float, numbers), torch.rand(1, generator=of_torch).item()]
"""


def test_a_seeded_generator_moves_on_however_deep_it_is(xkernel):
    xkernel.ok(f"{HOLDERS}\ndrawn = []")
    for options in ("", "group=g", "group=g", "", "group=g"):
        xkernel.ok(f"%%distributed nprocs=2 {options} gather=both\nboth = draw()")
        xkernel.ok("assert both[0] == both[1]\ndrawn.append(both[0])")
    xkernel.ok("from xeus_distributed import distributed\ndrawn += [distributed(nprocs=1)(draw)(), draw()]")
    xkernel.ok(HOLDERS)
    assert xkernel.value("drawn") == [xkernel.value("draw()") for _ in range(7)]


def test_a_group_keeps_its_holder_and_a_pulled_holder_follows(xkernel):
    xkernel.ok("""
        import numpy
        class Holder:
            def __init__(self, rng): self.rng, self.drawn = rng, []
        first = Holder(numpy.random.default_rng(0))
        second = Holder(first.rng)
    """)
    draw = "%%distributed nprocs=2 group=g {}\n{}.drawn.append(float({}.rng.random()))"
    for options, name in (("", "first"), ("", "first"), ("", "second"), ("pull=first", "first"), ("", "first")):
        assert xkernel.ok(draw.format(options, name, name)).err == ""
        xkernel.ok("pass")
    plain = xkernel.value("numpy.random.default_rng(0).random(6).tolist()")
    assert xkernel.value("[*first.drawn, float(first.rng.random())]") == [plain[0], plain[1], plain[3], plain[5]]


def test_an_unseeded_generator_has_a_stream_for_each_rank_run_and_trial(xkernel):
    xkernel.ok("""
        import copy, hashlib, random, numpy
        from numpy.random import MT19937, PCG64, Generator, RandomState, default_rng
        unseeded = [default_rng(), RandomState(), random.Random(), Generator(MT19937()), default_rng().spawn(1)[0]]
        for rng in unseeded: [rng.random() for _ in range(2000)]
        twins = copy.deepcopy(unseeded)
        seeded = [default_rng(int(hashlib.md5(b"").hexdigest(), 16)), Generator(PCG64(0).jumped()), RandomState()]
        seeded[2].set_state(RandomState(0).get_state())
        seeded.append(copy.deepcopy(random.Random(0)))
        def draw(generators): return [float(rng.random()) for rng in generators]
        runs = []
    """)
    for options in ("", "pull=unseeded,twins", "", "each=range(2) as=item"):
        cell = "own, same = draw(unseeded), draw(seeded)\nassert own == draw(twins)"
        xkernel.ok(f"%%distributed nprocs=2 {options} gather=own,same\n{cell}")
        xkernel.ok("assert same[0] == same[1]\nruns += own")
    assert xkernel.value("len({number for run in runs for number in run})") == 8 * 5


@pytest.mark.parametrize("seed", [0, 2**80, "a text", 0.5, None])
@pytest.mark.parametrize("draws", [0, 1, 100_000])
def test_a_twisters_state_shows_whether_it_had_a_seed(seed, draws):
    generator = random.Random(seed)
    generator.getrandbits(32 * draws)
    assert _core.twister_comes_from_a_seed(generator.getstate()[1][:-1], 1000) == (seed is not None)


def test_a_generator_in_a_change_to_a_module_moves_on(xkernel):
    (xkernel.folder / "noise.py").write_text("rng = None\ndef draw(): return rng.random()")
    xkernel.ok("import noise, random\nnoise.rng = random.Random(0)\ndrawn = []")
    for options in ("", "group=g", "group=g", ""):
        xkernel.ok(f"%%distributed nprocs=1 {options} pull=number\nnumber = noise.draw()")
        xkernel.ok("drawn.append(number)")
    plain = random.Random(0)
    assert xkernel.value("[*drawn, noise.draw()]") == [plain.random() for _ in range(5)]
    xkernel.ok("noise.rng = None")


def test_optuna_trials_in_ranks(xkernel):
    xkernel.ok("""
        import optuna
        from xeus_distributed import distributed
        def objective(trial): return trial.suggest_float("x", 0, 1)
        def study(storage="sqlite:///study.db", **options):
            return optuna.create_study(storage=storage, sampler=optuna.samplers.TPESampler(**options))
        in_ranks, plain = study(seed=0, n_startup_trials=2), study(seed=0, n_startup_trials=2)
        in_ranks.optimize(distributed(nprocs=2)(objective), 3)
        plain.optimize(objective, 3)
        assert [(t.params, t.value) for t in in_ranks.trials] == [(t.params, t.value) for t in plain.trials]
        assert len(set(distributed(nprocs=2, gather=True)(objective)(study().ask()))) == 1
        assert len(set(distributed(nprocs=2, each=[plain.ask(), plain.ask()])(objective)())) == 2
    """)


@pytest.mark.parametrize(("storage", "asking"), [(None, "0"), ("sqlite:///one.db", "0"), ("sqlite:///all.db", "01")])
def test_optuna_prunes_from_a_function_as_it_does_plainly(kernel, storage, asking):
    kernel.ok(f"""
        import optuna, os
        from xeus_distributed import distributed
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            trial.set_user_attr("double", 2 * x)
            for step in range(3) if os.environ.get("RANK", "0") in {asking!r} else ():
                trial.report(x + 1 / (1 + step), step)
                if trial.should_prune():
                    raise optuna.TrialPruned
            return x
        def search(objective):
            sampler, pruner = optuna.samplers.TPESampler(seed=1), optuna.pruners.SuccessiveHalvingPruner(1, 2)
            study = optuna.create_study(storage={storage!r}, sampler=sampler, pruner=pruner)
            study.optimize(objective, 6)
            return [(t.state.name, t.params, t.intermediate_values, t.user_attrs, t.value) for t in study.trials]
        plain, in_ranks = search(objective), search(distributed(nprocs=2)(objective))
    """)
    assert kernel.value("plain") == kernel.value("in_ranks") and "PRUNED" in str(kernel.value("plain"))


def test_the_tell_loop_records_a_sweeps_pruned_and_failed_trials(xkernel):
    xkernel.ok("import optuna\nstudy = optuna.create_study()\ntrials = [study.ask() for _ in range(3)]")
    sweep = """
        %%distributed nprocs=2 each=trials as=trial gather=score
        score = trial.suggest_float("x", 0, 1) / trial.number
        if trial.number == 1: raise optuna.TrialPruned
    """
    xkernel.fails(sweep, "RankError", "1 of 3 trials failed")
    manual = (Path(__file__).parents[2] / "docs" / "functions.md").read_text()
    xkernel.ok(re.search(r"```python\n(for trial, value in zip.*?)```", manual, re.S)[1])
    assert xkernel.value("[(t.state.name, len(t.params)) for t in study.trials]") == [
        ("FAIL", 1),
        ("PRUNED", 1),
        ("COMPLETE", 1),
    ]
    xkernel.ok("trial = study.ask()")
    xkernel.ok("%%distributed nprocs=1 background=away\ntrial.report(1.0, 0)")
    xkernel.fails("%distributed attach away", "RankError", 'storage="sqlite')


def test_a_generator_that_was_imported_from_a_module_stays_the_modules_own(xkernel):
    (xkernel.folder / "dice.py").write_text("import numpy\nrng = numpy.random.default_rng(0)")
    xkernel.ok("import dice, numpy\nfrom dice import rng")
    xkernel.ok("%%distributed nprocs=1 pull=first\nfirst = rng.random(), dice.rng.random()")
    xkernel.ok("%%distributed nprocs=1 pull=second\nsecond = dice.rng.random()")
    xkernel.ok("assert [*first, second, rng.random()] == numpy.random.default_rng(0).random(4).tolist()")
