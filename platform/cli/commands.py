"""The commands."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Argument, Option

from omtseg.cli import options as o
from omtseg.cli import printing
from omtseg.cli.named_files import split_predict_arguments
from omtseg.cli.repeats import CommandWithoutRepeats
from omtseg.cli.start_up import import_nibabel_alone

app = typer.Typer(
    help="Brain-tumour segmentation for MRI, by optimal mass transport. For research, not diagnosis.",
    epilog="To begin: omtseg predict SCANS masks. For a command's options and examples: omtseg COMMAND --help.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def command[Function: Callable[..., None]](*examples: str, **settings: Any) -> Callable[[Function], Function]:
    """Register a command. Its help ends with the `examples`, which \\b keeps from being wrapped."""
    epilog = "\n".join(["\b", "Examples:", *(f"  omtseg {example}" for example in examples)])
    return app.command(cls=CommandWithoutRepeats, epilog=epilog, context_settings=settings)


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


@command("demo my-demo")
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


@command("check scans --allow-missing", "check dataset --labels brats2021 --modalities flair,t1ce")
def check(
    data: o.Data,
    labels: o.Labels = None,
    channels: o.Channels = None,
    trust_names: o.TrustNames = False,
    modalities: Annotated[
        str | None, Option(help="The sequences that every case must have. By default, the data's.")
    ] = None,
    allow_missing: Annotated[bool, Option("--allow-missing", help="Accept cases that lack some sequences.")] = False,
) -> None:
    """List the cases and every problem.

    Exits with 1 if there is a problem.
    """
    from omtseg.cli.checked import print_checked
    from omtseg.data.find.names import parse_channels
    from omtseg.jobs.check import check

    sequences = parse_channels(modalities) if modalities else None
    print_checked(check(data, o.reading(labels, channels, trust_names), sequences, partial=allow_missing))


@command("cube scans/patient-7 cube", "cube scans/patient-7 cube --model included")
def cube(
    case: Annotated[str, Argument(metavar="CASE", help="One case's folder.")],
    out: o.Out,
    model: Annotated[
        str | None, Option(help="Magnify the tumour that this model finds: its folder, or `included`.")
    ] = None,
    preset: o.Preset = None,
    config: o.Config = None,
    overrides: o.Overrides = None,
    labels: o.Labels = None,
    channels: o.Channels = None,
    trust_names: o.TrustNames = False,
    trust_code: o.TrustCode = False,
) -> None:
    """Show how one brain is mapped onto a cube.

    Writes the cube as NIfTI, a picture, and figures of the map's quality.
    """
    from omtseg.jobs.cube import cube

    configuration, reading = o.configuration(preset, config, overrides), o.reading(labels, channels, trust_names)
    figures = cube(case, out, configuration, reading, model=model, trust_code=trust_code)
    printing.table(({"figure": name, "value": value} for name, value in figures.items()), ("figure", "value"))
    print(f"cube.nii.gz, cube.png and quality.json are in {out}.")


@command("prepare dataset runs/first --preset cpu")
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
    """Read and map the training cases ahead of `train`.

    `train` does this itself if need be. The results are a Parquet file for each case, in RUN/cache.
    """
    from omtseg.jobs.prepare import prepare

    printing.exit_on(
        prepare(data, run, o.configuration(preset, config, overrides), o.reading(labels, channels, trust_names))
    )
    print(f"The prepared cases are in {run}.")


@command(
    "train dataset runs/first --preset cpu",
    "train dataset runs/five --folds 5 --set split.test=0.2",
    "train corrected runs/tuned --init included",
)
def train(
    data: o.Data,
    run: o.RunFolder,
    preset: o.Preset = None,
    config: o.Config = None,
    overrides: o.Overrides = None,
    folds: Annotated[int | None, Option(metavar="K", help="Cross-validate, and save a model of all K folds.")] = None,
    fold: Annotated[int | None, Option(help="Train only this fold, counted from 0.")] = None,
    splits: Annotated[str | None, Option(metavar="FILE", help="Import nnU-Net's splits_final.json.")] = None,
    init: Annotated[
        str | None, Option(metavar="MODEL", help="Fine-tune this model: its folder, or `included`.")
    ] = None,
    skip_bad: o.SkipBad = False,
    allow_failures: o.AllowFailures = False,
    labels: o.Labels = None,
    channels: o.Channels = None,
    trust_names: o.TrustNames = False,
    trust_code: o.TrustCode = False,
) -> None:
    """Train a model on labelled scans.

    Writes RUN/model and RUN/report.html. Run it again to resume, or after adding cases.
    """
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


@command(
    "predict scans masks",
    "predict --flair a.nii.gz --t1ce b.nii.gz mask.nii.gz",
    "predict runs/first/model scans masks",
    ignore_unknown_options=True,
)
def predict(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="[MODEL] DATA OUT",
            help="MODEL is a model's folder, such as RUN/model; without it, the included model is used. DATA is one "
            "case's folder, a data set, DICOM or a manifest. OUT is a folder, or one case's mask, NAME.nii.gz.",
        ),
    ],
    flair: o.Scan = None,
    t1: o.Scan = None,
    t1ce: o.Scan = None,
    t2: o.Scan = None,
    brain: Annotated[
        str | None, Option(metavar="FILE", help="Your own brain mask, for named scans with a skull.")
    ] = None,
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
    """Segment scans, and measure what is found.

    Writes OUT/<case>.nii.gz, cases.csv, lesions.csv and report.html. A rerun does only new or changed cases.

    For one case, you may name its files in place of DATA. A model's other sequences have options too, such as --adc.
    """
    named = {"flair": flair, "t1": t1, "t1ce": t1ce, "t2": t2, "brain": brain}
    model, data, out = split_predict_arguments(arguments, named)
    import_nibabel_alone()

    from omtseg import storage
    from omtseg.config.layers import parse_overrides
    from omtseg.jobs.predict import names_a_mask, predict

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
    printing.exit_on_failed(rows, allowed=allow_failures)


@command("measure masks volumes", "measure corrected volumes --scans scans --labels brats2021")
def measure(
    masks: Annotated[
        str, Argument(metavar="MASKS", help="A folder of masks from any tool, one mask, or a labelled data set.")
    ],
    out: o.Out,
    scans: Annotated[
        str | None, Option(metavar="DATA", help="The masks' scans, for the pictures and each lesion's side.")
    ] = None,
    allow_failures: o.AllowFailures = False,
    labels: o.Labels = None,
    channels: o.Channels = None,
    trust_names: o.TrustNames = False,
) -> None:
    """Measure any masks: volumes, lesions and change over time.

    Writes OUT/cases.csv, lesions.csv and report.html. The masks are only read.
    """
    from omtseg.jobs.measure import measure

    rows = measure(masks, out, scans=scans, reading=o.reading(labels, channels, trust_names))
    printing.measured(rows, out)
    printing.exit_on_failed(rows, allowed=allow_failures)


@command("evaluate masks dataset scores", "evaluate masks cases.csv scores --against other-masks --by site")
def evaluate(
    predictions: Annotated[str, Argument(metavar="PREDICTIONS", help="A folder of masks.")],
    truth: Annotated[str, Argument(metavar="TRUTH", help="A labelled data set, or a folder of masks.")],
    out: o.Out,
    against: Annotated[
        list[str] | None, Option(metavar="PREDICTIONS", help="Compare with these masks. Repeat it for each model.")
    ] = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="Also sum up by this column of the manifest TRUTH.")
    ] = None,
    rule: Annotated[str | None, Option(help="The lesion-wise rule, such as BraTS-GLI. By default, the id's.")] = None,
    labels: o.Labels = None,
    prediction_labels: Annotated[
        list[str] | None,
        Option(metavar="SCHEME|FILE", help="As --labels, for the predictions: once for all, or once for each folder."),
    ] = None,
    trust_names: o.TrustNames = False,
) -> None:
    """Score masks against references.

    Writes OUT/scores.csv, summary.csv and report.html, with tables, plots and methods for a paper.
    """
    from omtseg.jobs.evaluate import evaluate

    result = evaluate(
        predictions,
        truth,
        out,
        labels=labels,
        prediction_labels=prediction_labels,
        rule=rule,
        against=against,
        by=by,
        trust=trust_names,
    )
    printing.evaluation(result)
    print(f"report.html, scores.csv, summary.csv and the tables for a paper are in {out}.")
    printing.exit_on(result.failures)


@command("tune dataset runs/sweep --space dilation --preset cpu")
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
    """Try many settings, and find the best.

    Writes RUN/trials.csv, best.yaml and report.html. Run it again to resume.
    """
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


@command("report runs/first")
def report(folder: Annotated[str, Argument(metavar="FOLDER", help="The output of another command.")]) -> None:
    """Rebuild FOLDER/report.html from the saved results."""
    from omtseg.jobs.report import report

    print(report(folder))


@command("clean runs/first", "clean")
def clean(
    run: Annotated[str | None, Argument(metavar="[RUN]", help="The run's folder. Local or s3://.")] = None,
) -> None:
    """Remove the files that omtseg can make again.

    These are a run's prepared cases or, without RUN, the cache of raw scans' registrations and brain masks.
    """
    from omtseg.jobs.clean import clean

    print(f"Freed {clean(run) / 1e9:.2f} GB.")
