"""The part of a page on training: what ran, the learning curves and the held-out cases' Dice."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from omtseg.metrics.statistics import paired_difference, summarise
from omtseg.report.blocks import Section, Tile, interval, render, table
from omtseg.report.charts import Chart, Points, line_chart
from omtseg.report.saved import Row, Saved, grouped, number, numbers

_MAX_POINTS = 300
_NETWORKS = {"net0": "Net0", "main": "Main network"}
_EPOCH_SETTINGS = {"net0": "net0.epochs", "main": "train.epochs"}
_NET0 = "Net0 is the small network that finds the tumour, so that the main network can see it magnified."


def tiles(saved: Saved) -> list[Tile]:
    found = []
    for split, rows in grouped(saved.rows("validation.csv"), "split").items():
        for region in saved.task.region_names:
            if scored := [row for row in rows if numbers([row], f"dice_{region}")]:
                summary = summarise(numbers(scored, f"dice_{region}"), _patients(scored))
                bounds = interval({"low": str(summary.low), "high": str(summary.high)}, ", 95% interval ")
                found.append(Tile(f"{region} Dice, {split}", f"{summary.mean:.3f}", f"{len(scored)} cases{bounds}"))
    return found


def sections(saved: Saved, ranked_trials: Mapping[str, str]) -> Iterator[Section]:
    """`ranked_trials` gives each trial's swept values by its number, best first."""
    history = saved.rows("history.csv")
    if gains := list(_gains(saved)):
        caption = "Each held-out case is scored with the starting model and with the new one."
        yield table("gains", "Gain from fine-tuning", caption, gains)
    if history and "trial" not in history[0]:
        caption = "Under a time limit (max_minutes), fewer epochs may run than were asked for."
        yield table("networks", "Networks", caption, list(_networks(history)))
    if charts := learning_curves(history, ranked_trials, saved.task.region_names):
        caption = " ".join(
            ["Dice here is that of one network, without averaging or clean-up."]
            + ["Rings mark the checkpoints that the model keeps."] * any(map(_is_kept, history))
            + [_NET0] * ("net0" in grouped(history, "network"))
        )
        yield Section("curves", "Learning curves", caption, render("lines.html", charts=charts, source="history.csv"))


def epochs_run(saved: Saved) -> dict[str, str]:
    """For each setting of epochs, how many ran, such as `235` or, where folds or trials differ, `230 to 241`."""
    ran = {}
    for network, rows in grouped(list(_networks(saved.rows("history.csv"))), "network").items():
        if (setting := _EPOCH_SETTINGS.get(network)) and (epochs := numbers(rows, "epochs")):
            ran[setting] = " to ".join(dict.fromkeys(f"{count:.4g}" for count in (min(epochs), max(epochs))))
    return ran


def learning_curves(history: list[Row], ranked_trials: Mapping[str, str], regions: Sequence[str]) -> list[Chart]:
    """Loss and validation Dice by epoch for each network: a line a fold or trial, or a line a region if it ran once."""
    rank = {trial: place for place, trial in enumerate(ranked_trials)}
    charts = []
    for network, rows in grouped(history, "network").items():
        trials = grouped(rows, "trial")
        runs = {}
        for trial in sorted(trials, key=lambda trial: rank.get(trial, len(rank))):
            folds = grouped(trials[trial], "fold")
            for fold, epochs in folds.items():
                parts = [f"trial {trial}"] * bool(trial) + [f"fold {fold}"] * (len(folds) > 1)
                values = f" ({ranked_trials[trial]})" if ranked_trials.get(trial) else ""
                runs[(", ".join(parts) or "training") + values] = epochs
        losses = {name: (epochs, "loss") for name, epochs in runs.items()}
        dices = {name: (epochs, "dice") for name, epochs in runs.items()}
        if len(runs) == 1:
            dices = {region: (rows, f"dice_{region}") for region in regions if numbers(rows, f"dice_{region}")}
            if len(dices) != 1:
                dices = {"mean of the regions" if "mean" in dices else "mean": (rows, "dice"), **dices}
        for measure, sources in (("training loss", losses), ("validation Dice", dices)):
            if series := {name: points for name, source in sources.items() if (points := _points(*source))}:
                marked = list(sources.items())[: len(runs)]  # of one run's regions, only their mean
                marks = {name: _points(list(filter(_is_kept, epochs)), column) for name, (epochs, column) in marked}
                title = f"{_NETWORKS.get(network, network or 'Network')}: {measure}"
                charts.append(line_chart(title, "epoch", series, marks=marks))
    return charts


def _patients(rows: list[Row]) -> list[str]:
    return [row.get("patient") or row.get("case", "") for row in rows]


def _is_kept(row: Row) -> bool:
    return row.get("kept") == "True"


def _points(rows: list[Row], column: str) -> Points:
    """(epoch, value) in order. An epoch that was repeated after a restart keeps its later value."""
    pairs = ((number(row.get("epoch")), number(row.get(column))) for row in rows)
    points = sorted({epoch: value for epoch, value in pairs if epoch is not None and value is not None}.items())
    return points[:-1][:: math.ceil(len(points) / _MAX_POINTS) or 1] + points[-1:]


def _networks(history: list[Row]) -> Iterator[Row]:
    """A row for each network that was trained."""
    runs: dict[tuple[str, ...], list[Row]] = {}
    for row in history:
        runs.setdefault(tuple(row.get(column, "") for column in ("network", "fold", "trial")), []).append(row)
    for (network, fold, _), rows in runs.items():
        kept = numbers(list(filter(_is_kept, rows)), "epoch")
        yield {
            "network": network,
            "fold": fold,
            "epochs": f"{max(numbers(rows, 'epoch'), default=0):.4g}",
            "steps": rows[-1].get("step", ""),
            "minutes": "".join(str(seconds / 60) for seconds in numbers(rows[-1:], "seconds")),
            "kept_epochs": " · ".join(f"{epoch:.4g}" for epoch in kept),
        }


def _gains(saved: Saved) -> Iterator[Row]:
    for split, rows in grouped(saved.rows("validation.csv"), "split").items():
        for region in saved.task.region_names:
            column = f"dice_{region}"
            if paired := [case for case in rows if numbers([case], column) and numbers([case], f"before_{column}")]:
                before, after = numbers(paired, f"before_{column}"), numbers(paired, column)
                gain = paired_difference(after, before, _patients(paired))
                row = {"split": split, "region": region, "cases": len(paired)}
                row |= {"dice_before": fmean(before), "dice_after": fmean(after), "gain": gain.mean}
                row |= {"gain_low": gain.low, "gain_high": gain.high}
                yield {key: "" if value is None else str(value) for key, value in row.items()}
