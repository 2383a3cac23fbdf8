"""The plots of a sweep's score against its settings."""

import pytest

from omtseg.report.sweep import score_plots, trial_values


def ranked(setting, *cells, dices=("0.9", "0.7", "0.5")):
    return [
        {"trial": str(number), "status": "finished" if dice else "stopped", "dice": dice, "epochs": str(number)}
        | {"omt.solver": "homotopy", setting: cell, "dice_WT": dice, "message": f"about {number}"}
        for number, (cell, dice) in enumerate(zip(cells, dices, strict=True))
    ]


@pytest.mark.parametrize(
    ("cells", "ticks", "is_logarithmic"),
    [(("4", "2", "8"), ("4", "2", "8"), False), (("0.001", "1e-05", "0.1"), ("0.001", "1e-05", "0.1"), True)],
)
def test_each_dot_lies_at_the_ticks_of_its_value_and_its_score(cells, ticks, is_logarithmic):
    (plot,) = score_plots(ranked("train.learning_rate", *cells))
    x, y = ({label: position for position, label in axis} for axis in (plot.x_ticks, plot.y_ticks))
    assert (plot.setting, plot.is_logarithmic) == ("train.learning_rate", is_logarithmic)
    assert [(dot.x, dot.y, dot.kind) for dot in reversed(plot.dots)] == [
        (x[ticks[0]], y["0.9"], "best"),
        (x[ticks[1]], y["0.7"], "finished"),
        (x[ticks[2]], y["0.5"], "finished"),
    ]


def test_long_values_get_a_key_and_a_stopped_trial_lies_below_the_scores():
    losses = ['{"dice": 1, "cross_entropy": 1}', '{"dice": 1, "cross_entropy": 0.5}', '{"focal": 1}']
    (plot,) = score_plots(ranked("loss", *losses, dices=("0.9", "0.7", "")))
    assert [plot.key[label] for _, label in plot.x_ticks] == losses
    assert plot.dots[0].kind == "unscored"
    assert plot.dots[0].y > max(position for position, _ in plot.y_ticks)


def test_nothing_is_plotted_without_a_score_but_the_curves_are_still_named():
    trials = ranked("omt.refine", "True", "False", dices=("", ""))
    assert score_plots(trials) == score_plots([]) == []
    assert trial_values(trials) == {"0": "omt.refine=True", "1": "omt.refine=False"}
