"""`prepare`: write a run's first shards, ahead of training."""

from omtseg.data.find.options import ReadOptions
from omtseg.errors import Failure
from omtseg.models.assembly import check_settings
from omtseg.models.phase import phases_of
from omtseg.report import recording
from omtseg.runs.configuration import Configuration
from omtseg.runs.folder import Run
from omtseg.runs.preparing import ShardSet, check_disk, remove_damaged
from omtseg.runs.study import task_of, usable_cases, with_spacing


def prepare(
    data: str, folder: str, configuration: Configuration = Configuration(), reading: ReadOptions = ReadOptions()
) -> list[Failure]:
    """Write every usable case's first shard, and return the cases that failed, each with `case` and `message`.

    Example:
        prepare("s3://lab/scans", "s3://lab/run", Configuration("gpu"))
    """
    run = Run(folder)
    settings, reading = run.with_its_sequences(configuration.resolve(run.settings())), run.reading(reading)
    check_settings(settings)
    run.begin(settings)
    with recording(run.folder, "prepare", settings.model_dump(mode="json")) as status:
        usable, sequences = usable_cases(data, run, settings, reading, status)
        if cases := list(usable.values()):
            settings = with_spacing(settings, cases)
            phases = phases_of(settings, task_of(run, cases, sequences))
            shards = ShardSet.of(run, settings, phases[:1])
            check_disk(shards, [], cases, 0)
            run.remember(reading)
            remove_damaged(shards.paths(cases, validation=False))
            status.failures += shards.write(cases)
        return status.failures
