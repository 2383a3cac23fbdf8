"""Arguments and options that several commands share."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from omtseg.data.find.options import ReadOptions
    from omtseg.runs.configuration import Configuration

Data = Annotated[
    str, Argument(metavar="DATA", help="A data set, one case's folder, or a CSV manifest. Local or s3://.")
]
RunFolder = Annotated[str, Argument(metavar="RUN", help="The run's folder. Local or s3://.")]
Out = Annotated[str, Argument(metavar="OUT", help="The folder for the results. Local or s3://.")]

Preset = Annotated[str | None, Option(help="cpu, gpu, resunet-omt, res-gated-unet, dense-unet-2d or ddb-unet.")]
Config = Annotated[str | None, Option(metavar="FILE", help="A YAML file of settings, applied over the preset.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one setting. Repeatable.")]

Labels = Annotated[
    str | None,
    Option(
        metavar="SCHEME|FILE",
        help="brats2021, brats2023, brats2024, brats2024-ped, msd, lumiere, hd-glio, binary, or a file of classes.",
    ),
]
Scan = Annotated[str | None, Option(metavar="FILE", help="This sequence's file, in place of DATA.")]
Channels = Annotated[str | None, Option(metavar="ORDER", help="The order of numbered scans, such as flair,t1,t1ce,t2.")]
TrustNames = Annotated[bool, Option("--trust-names", help="Flag, not refuse, files whose anatomy looks wrong.")]
TrustCode = Annotated[bool, Option("--trust-code", help="Import the network class that a model or run names.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Leave out the cases that have a problem, and go on.")]
AllowFailures = Annotated[bool, Option("--allow-failures", help="Exit with 0 even if some cases or trials fail.")]


def configuration(
    preset: str | None, config: str | None, overrides: list[str] | None, trust_code: bool = False
) -> "Configuration":
    from omtseg.runs.configuration import Configuration

    return Configuration(preset, config, overrides or (), trust_code)


def reading(labels: str | None, channels: str | None, trust_names: bool) -> "ReadOptions":
    from omtseg.data.find.names import parse_channels
    from omtseg.data.find.options import ReadOptions

    return ReadOptions(labels, tuple(parse_channels(channels)) if channels else None, trust_names)
