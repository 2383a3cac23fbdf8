"""`prepare`: write a run's first shards, ahead of training."""

from omtseg.data.find.options import ReadOptions
from omtseg.models.assembly import check_settings
from omtseg.report import recording
from omtseg.runs.configuration import Configuration
from omtseg.runs.folder import Run, remembered
from omtseg.runs.preparing import check_disk, first_recipe, remove_damaged, shard_paths, write_shards
from omtseg.runs.study import usable_cases, with_spacing


def prepare(
    data: str, folder: str, configuration: Configuration = Configuration(), reading: ReadOptions = ReadOptions()
) -> list[dict[str, str]]:
    """Write every usable case's phase I shard, and return the cases that failed."""
    run = Run(folder)
    settings = configuration.resolve(run.settings())
    reading = remembered(reading, run.record())
    if ":" not in settings.network.name:  # a user's own class is imported only to train it
        check_settings(settings, trust_code=False)
    run.begin(settings)
    with recording(run.folder, "prepare", settings.model_dump(mode="json")) as status:
        if entries := list(usable_cases(data, run, settings, reading, status).values()):
            settings = with_spacing(settings, entries)
            check_disk(run, settings, entries, 0, status)
            run.remember(labels=reading.labels, channels=reading.channels)
            recipe = first_recipe(settings)
            remove_damaged(shard_paths(run, recipe, entries, validation=False))
            status.failures += write_shards(run, recipe, entries)
        return status.failures
