"""Space files, and the searches over them."""

import itertools
import math
import re
from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omtseg.config import layers
from omtseg.errors import InputError
from omtseg.models.assembly import check_settings
from omtseg.storage.keys import key_of
from omtseg.tune.search import Search
from omtseg.tune.space import Domain, Space, read_space, space_names
from omtseg.tune.trial import Trial


@pytest.fixture
def space(tmp_path):
    def read(text):
        (tmp_path / "space.yaml").write_text(text)
        return read_space(str(tmp_path / "space.yaml"))

    return read


def searched(search, score):
    trials = []
    for number in range(search.trials):
        values = search.propose(trials)
        trials.append(Trial(number=number, values=values, status="finished", regions={"WT": score(values)}))
    return trials


def test_keys_may_be_dotted_or_nested(space):
    nested = space("omt:\n  dilation: {grid: [3, 5]}\ntrain: {learning_rate: {loguniform: [1e-4, 1e-2]}}")
    assert nested == space("omt.dilation: {grid: [3, 5]}\ntrain.learning_rate: {loguniform: [0.0001, 0.01]}")
    assert nested.domains["train.learning_rate"] == Domain("loguniform", (1e-4, 1e-2))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "varies no setting"),
        ("- 3", "key: value"),
        ("omt: {blur: {grid: [3]}}\nomt: {size: {grid: [32]}}", "`omt` is written twice"),
        ("omt: {blur: {grid: [3]}}\nomt.blur: {choice: [5]}", "omt.blur is written twice"),
        ("omt: {grid: [{size: 32}, {blur: 3}]}\nomt.blur: {grid: [5]}", "omt.blur is written twice"),
        ("loss.dice: {uniform: [1, 2]}\nloss: {grid: [{focal: 1}]}", "loss would replace"),
        pytest.param(f"seed: {{grid: {list(range(1001))}}}", "limit of 1000 values", id="long"),
        ("omt.dilation: [3, 5]", "omt.dilation has no domain"),
        ("omt.dilation: {gird: [3, 5]}", "omt.dilation has no domain"),
        ("omt.dilation: {grid: []}", "not an empty one"),
        ("omt.dilation: {grid: 3}", "must be a list"),
        ("omt.dilation: {grid: [3, 3.0]}", "twice"),
        ("loss.dice: {uniform: [1, 2, 3]}", "two numbers"),
        ("loss.dice: {uniform: [a, b]}", "two numbers"),
        ("loss.dice: {uniform: [2, 1]}", "lower number to a higher"),
        ("loss.dice: {uniform: [0, .inf]}", "lower number to a higher"),
        ("loss.dice: {loguniform: [0, 1]}", "above 0"),
        ("train.batch: {integer: [1, 2.5]}", "whole numbers"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_faulty_space_is_refused(space, text, complaint):
    with pytest.raises(InputError, match=re.escape(complaint)):
        space(text)


def test_a_missing_space_names_the_shipped_ones():
    with pytest.raises(InputError, match="dilation, gamma"):
        read_space("dilatoin")


@pytest.mark.parametrize("name", space_names())
def test_each_shipped_space_runs_and_begins_with_its_paper(name):
    paper = layers.preset(name.removeprefix("loss-") if name.startswith("loss-") else "resunet-omt")
    variants = [layers.apply(paper, values) for values in Search.of(read_space(name)).foreseen()]
    assert variants[0] == paper
    assert len({key_of(variant) for variant in variants}) == len(variants) > 2
    for values in read_space(name).extremes():
        check_settings(layers.apply(layers.preset("cpu"), values))


def test_a_grid_visits_every_combination_and_draws_the_ranges(space):
    search = Search.of(space("a: {grid: [1, 2, 3]}\nb: {grid: [x, y]}\nc: {uniform: [0, 1]}"), trials=12)
    trials = search.foreseen()
    assert [(values["a"], values["b"]) for values in trials] == 2 * list(itertools.product([1, 2, 3], "xy"))
    assert len({values["c"] for values in trials}) == 12


@pytest.mark.parametrize("method", ["grid", "random", "optuna"])
def test_a_small_space_is_exhausted_without_repeats(space, method):
    search = Search.of(space("a: {grid: [[1, 2], [3]]}\nb: {integer: [1, 4]}"), method, trials=50)
    tried = sorted((trial.values["a"], trial.values["b"]) for trial in searched(search, lambda values: values["b"]))
    assert tried == list(itertools.product([[1, 2], [3]], range(1, 5)))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.floats(1e-6, 1e3), st.floats(1.0001, 1e3), st.sampled_from(["uniform", "loguniform"]), st.integers(0, 99))
def test_draws_stay_in_range_and_follow_the_seed(low, ratio, kind, seed):
    search = Search.of(Space({"x": Domain(kind, (low, low * ratio))}), trials=5, seed=seed)
    assert all(low <= values["x"] <= low * ratio for values in search.foreseen())
    assert Search.of(search.space, trials=9, seed=seed).foreseen()[:5] == search.foreseen()


def test_loguniform_is_even_in_the_exponent(space):
    draws = Search.of(space("x: {loguniform: [1e-6, 1]}"), trials=300).foreseen()
    assert median(math.log10(values["x"]) for values in draws) == pytest.approx(-3, abs=0.5)


def test_optuna_closes_in_on_a_peak_and_random_search_does_not(space):
    def late_distance(method):
        search = Search.of(space("x: {uniform: [0, 1]}"), method, trials=40)
        trials = searched(search, lambda values: 1 - abs(values["x"] - 0.8))
        return median(abs(trial.values["x"] - 0.8) for trial in trials[20:])

    assert late_distance("optuna") < late_distance("random") / 2


def test_optuna_takes_stopped_failed_and_running_trials(space):
    search = Search.of(space("x: {loguniform: [0.1, 1]}\ny: {choice: [a, b]}"), "optuna", trials=9)
    trials = searched(search, lambda values: values["x"])
    for number, status, rungs in ((0, "stopped", {1: 0.2}), (1, "failed", {}), (2, "running", {1: 0.4})):
        trials[number] = Trial(number=number, values=trials[number].values, status=status, rungs=rungs)
    replayed = [Trial.model_validate_json(trial.model_dump_json()) for trial in trials]
    assert search.propose(replayed) == search.propose(trials)
    assert search.propose(trials) not in [trial.values for trial in trials]


@pytest.mark.parametrize(
    ("method", "trials", "complaint"),
    [("bayes", 3, "Unknown search"), ("grid", 3, "needs a key"), (None, 0, "at least")],
)
def test_an_impossible_search_is_refused(space, method, trials, complaint):
    with pytest.raises(InputError, match=complaint):
        Search.of(space("x: {uniform: [0, 1]}"), method, trials)


def test_a_grid_is_foreseen_in_order_without_comparing_its_trials(monkeypatch):
    plan = Search.of(Space({key: Domain("grid", tuple(range(10))) for key in "abc"}))
    monkeypatch.setattr(Search, "propose", None)  # each call of it reads every earlier trial
    assert [tuple(values.values()) for values in plan.foreseen()] == list(itertools.product(range(10), repeat=3))


def test_a_sweep_past_the_limit_is_refused_but_may_be_sampled():
    huge = Space({f"key{number}": Domain("grid", (0, 1, 2)) for number in range(30)})
    with pytest.raises(InputError, match=r"205,891,132,094,649 trials, and the limit is 1,000"):
        Search.of(huge)
    assert len(Search.of(huge, "random", 50).foreseen()) == 50


def test_a_narrow_range_ends_with_its_last_value():
    plan = Search.of(Space({"rate": Domain("uniform", (0.9998, 1.002))}), trials=1000)
    assert sorted(values["rate"] for values in plan.foreseen()) == [0.9998, 0.9999, 1.0, 1.001, 1.002]
