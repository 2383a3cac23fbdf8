"""The commands."""

from typing import Annotated

import typer
from typer import Argument, Option

from omtseg.cli import options as o
from omtseg.cli import printing
from omtseg.cli.named_files import split_predict_arguments
from omtseg.cli.repeats import CommandWithoutRepeats
from omtseg.errors import Failure

app = typer.Typer(
    help="Brain-tumour segmentation for MRI, by optimal mass transport. For research, not diagnosis.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
command = app.command(cls=CommandWithoutRepeats)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"omtseg {version('omtseg')}")
        raise typer.Exit


@app.callback()
def omtseg(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@command
def demo(out: o.Out = "demo") -> None:
    """Train, predict and evaluate on generated phantoms."""
    from omtseg import storage
    from omtseg.jobs.demo import demo

    result = demo(out)
    printing.evaluation(result)
    print("These are phantoms, so the scores show that it works and not how well.")
    print(f"Results are in {storage.absolute(out)}:")
    print("  scores/report.html  scores and overlays\n  run/report.html     learning curves")
    print("  cube/cube.png       a brain beside its cube\n  masks/, run/model/  the masks and the model")
    printing.exit_on(result.failures)


@command
def check(
    data: o.Data,
    labels: o.Labels = None,
    channels: o.Channels = None,
    trust_names: o.TrustNames = False,
    modalities: Annotated[
        str | None, Option(help="The sequences that every case must have. By default, the data's.")
    ] = None,
) -> None:
    """List the cases and every problem. Exits with 1 if there is one."""
    from omtseg.data.find.names import parse_channels
    from omtseg.jobs.check import check

    checked = check(data, o.reading(labels, channels, trust_names), parse_channels(modalities) if modalities else None)
    regions = (region for entry in checked.entries for region in entry.summary.region_ml or ())
    columns = {region: "brain_region_ml" if region == "brain" else f"{region}_ml" for region in regions}
    rows = [
        {
            **dict(entry.summary),
            "case": entry.files.name,
            "patient": entry.files.patient,
            "labels": (entry.summary.scheme or "?") if entry.summary.labelled else "none",
            **{columns[region]: ml for region, ml in (entry.summary.region_ml or {}).items()},
            "status": printing.case_status(entry.summary),
        }
        for entry in checked.entries
    ]
    printing.table(rows, ("case", "patient", "shape", "spacing_mm", "labels", "brain_ml", *columns.values(), "status"))
    print(f"Sequences: {', '.join(checked.sequences)}.")
    for note in checked.notes:
        print(note)
    flagged = [entry for entry in checked.entries if entry.summary.review_reasons]
    for entry in flagged:
        print(f"Review {entry.files.name}: {'; '.join(entry.summary.review_reasons)}.")
    print(f"{sum(row['status'] != 'problem' for row in rows)} usable case(s).")
    twice = [
        Failure(case=names[0], message=f"{' and '.join(names)} are the same scan. Keep one.")
        for names in checked.duplicates
    ]
    printing.exit_on(checked.problems + twice)


@command
def cube(
    case: Annotated[str, Argument(metavar="CASE", help="One case's folder.")],
    out: o.Out,
    model: Annotated[str | None, Option(help="Show the phase II cube, with this model's Net0.")] = None,
    preset: o.Preset = None,
    config: o.Config = None,
    overrides: o.Overrides = None,
    labels: o.Labels = None,
    channels: o.Channels = None,
    trust_names: o.TrustNames = False,
    trust_code: o.TrustCode = False,
) -> None:
    """Write one brain's cube as NIfTI, with a picture and the map's quality."""
    from omtseg.jobs.cube import cube

    configuration, reading = o.configuration(preset, config, overrides), o.reading(labels, channels, trust_names)
    figures = cube(case, out, configuration, reading, model=model, trust_code=trust_code)
    printing.table(({"figure": name, "value": value} for name, value in figures.items()), ("figure", "value"))
    print(f"cube.nii.gz, cube.png and quality.json are in {out}.")


@command
def prepare(
    data: o.Data,
    run: o.RunFolder,
    preset: o.Preset = None,
    config: o.Config = None,
    overrides: o.Overrides = None,
    labels: o.Labels = None,
    channels: o.Channels = None,
    trust_names: o.TrustNames = False,
) -> None:
    """Write the phase I shards only. `train` does this too."""
    from omtseg.jobs.prepare import prepare

    printing.exit_on(
        prepare(data, run, o.configuration(preset, config, overrides), o.reading(labels, channels, trust_names))
    )
    print(f"The shards are in {run}.")


@command
def train(
    data: o.Data,
    run: o.RunFolder,
    preset: o.Preset = None,
    config: o.Config = None,
    overrides: o.Overrides = None,
    folds: Annotated[int | None, Option(metavar="K", help="Cross-validate, and save a model of all K folds.")] = None,
    fold: Annotated[int | None, Option(help="Train only this fold, counted from 0.")] = None,
    splits: Annotated[str | None, Option(metavar="FILE", help="Import nnU-Net's splits_final.json.")] = None,
    init: Annotated[str | None, Option(metavar="MODEL", help="Fine-tune this model.")] = None,
    skip_bad: o.SkipBad = False,
    allow_failures: o.AllowFailures = False,
    labels: o.Labels = None,
    channels: o.Channels = None,
    trust_names: o.TrustNames = False,
    trust_code: o.TrustCode = False,
) -> None:
    """Run every unfinished stage, up to RUN/model. Run it again to resume."""
    from omtseg.jobs.train import Folds, train

    result = train(
        data,
        run,
        o.configuration(preset, config, overrides, trust_code),
        o.reading(labels, channels, trust_names),
        folds=Folds(count=folds, only=fold, splits_file=splits),
        init=init,
        skip_bad=skip_bad,
    )
    printing.held_out(result.scores)
    if result.model:
        print(f"The model is in {result.model}, and report.html is beside it.")
    printing.exit_on(result.unscored, allowed=allow_failures)


@app.command(cls=CommandWithoutRepeats, context_settings={"ignore_unknown_options": True})
def predict(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="MODEL [DATA] OUT",
            help="A model's folder, such as RUN/model; a data set, one case's folder or a manifest, unless files are "
            "named; and the folder for the masks, or one case's mask, NAME.nii.gz.",
        ),
    ],
    flair: o.Scan = None,
    t1: o.Scan = None,
    t1ce: o.Scan = None,
    t2: o.Scan = None,
    overrides: o.Overrides = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    probabilities: Annotated[bool, Option("--probabilities", help="Also write each region's probability.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace edited masks, and those of other models.")] = False,
    allow_failures: o.AllowFailures = False,
    labels: o.Labels = None,
    channels: o.Channels = None,
    trust_names: o.TrustNames = False,
    trust_code: o.TrustCode = False,
) -> None:
    """Write OUT/<case>.nii.gz and OUT/cases.csv. A rerun does only new or changed cases.

    For one case, name its files in place of DATA, with an option for each of the model's sequences, whatever they are
    called: omtseg predict MODEL --flair a.nii.gz --t1ce b.nii.gz --adc c.nii.gz mask.nii.gz
    """
    from omtseg import storage
    from omtseg.config.layers import parse_overrides
    from omtseg.jobs.predict import names_a_mask, predict

    model, data, out = split_predict_arguments(arguments, {"flair": flair, "t1": t1, "t1ce": t1ce, "t2": t2})
    rows = predict(
        model,
        data,
        out,
        reading=o.reading(labels, channels, trust_names),
        overrides=parse_overrides(overrides or ()),
        device=device,
        probabilities=probabilities,
        overwrite=overwrite,
        trust_code=trust_code,
    )
    if names_a_mask(storage.absolute(out)):
        printing.one_mask(rows[0], out)
    else:
        printing.masks(rows, out)
    failures = [row for row in rows if row["status"] == "failed"]
    printing.exit_on(failures, allowed=allow_failures and len(failures) < len(rows))


@command
def evaluate(
    predictions: Annotated[str, Argument(metavar="PREDICTIONS", help="A folder of masks.")],
    truth: Annotated[str, Argument(metavar="TRUTH", help="A labelled data set, or a folder of masks.")],
    out: o.Out,
    against: Annotated[str | None, Option(metavar="PREDICTIONS", help="Compare with these masks.")] = None,
    rule: Annotated[str | None, Option(help="The lesion-wise rule, such as BraTS-GLI. By default, the id's.")] = None,
    labels: o.Labels = None,
    prediction_labels: o.Labels = None,
    trust_names: o.TrustNames = False,
) -> None:
    """Score masks against references, into OUT/scores.csv."""
    from omtseg.jobs.evaluate import evaluate

    result = evaluate(
        predictions,
        truth,
        out,
        labels=labels,
        prediction_labels=prediction_labels,
        rule=rule,
        against=against,
        trust=trust_names,
    )
    printing.evaluation(result)
    print(f"scores.csv, summary.csv and report.html are in {out}.")
    printing.exit_on(result.failures)


@command
def tune(
    data: o.Data,
    run: o.RunFolder,
    space: Annotated[str, Option(metavar="FILE|NAME", help="A space file, or a shipped one such as dilation.")],
    preset: o.Preset = None,
    config: o.Config = None,
    overrides: o.Overrides = None,
    search: Annotated[str | None, Option(help="grid, random or optuna. By default, grid if the space has one.")] = None,
    trials: Annotated[int | None, Option(metavar="N", help="By default the whole grid, or else 20.")] = None,
    seed: Annotated[int, Option(help="Of the search's random draws.")] = 0,
    early_stopping: Annotated[bool, Option(help="Stop trials that fall behind, by ASHA.")] = True,
    at_once: Annotated[int | None, Option(metavar="N", help="The most trials that run side by side.")] = None,
    skip_bad: o.SkipBad = False,
    allow_failures: o.AllowFailures = False,
    labels: o.Labels = None,
    channels: o.Channels = None,
    trust_names: o.TrustNames = False,
    trust_code: o.TrustCode = False,
) -> None:
    """Sweep settings, into RUN/trials.csv and RUN/best.yaml. Run it again to resume."""
    from omtseg.tune.sweep import SearchOptions, tune

    result = tune(
        data,
        run,
        space,
        o.configuration(preset, config, overrides, trust_code),
        o.reading(labels, channels, trust_names),
        search=SearchOptions(method=search, trials=trials, seed=seed, early_stopping=early_stopping, at_once=at_once),
        skip_bad=skip_bad,
    )
    printing.table(result.rows, ("trial", "status", "dice", "epochs", *result.swept))
    if result.best is not None:
        print(f"Trial {result.best} is best. best.yaml, trials.csv and report.html are in {run}.")
    printing.exit_on(result.failures, allowed=allow_failures and result.best is not None)


@command
def report(folder: Annotated[str, Argument(metavar="FOLDER", help="The output of another command.")]) -> None:
    """Rebuild FOLDER/report.html from the saved results."""
    from omtseg.jobs.report import report

    print(report(folder))


@command
def clean(run: o.RunFolder) -> None:
    """Remove a run's shards and other rebuildable files, and nothing else."""
    from omtseg.jobs.clean import clean

    print(f"Freed {clean(run) / 1e9:.2f} GB.")
