"""Adding a setting, or changing a default, renames no stage and no model."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from omtseg.config import layers, stored
from omtseg.config.settings import Settings, TrainSettings

ROOT = Path(__file__).parents[2]


def test_every_setting_says_what_stored_results_assume():
    assert (
        layers.flatten(Settings().model_dump()).keys()
        == layers.flatten(stored.FIRST_RELEASE).keys() | stored.ADDED.keys()
    )


def test_a_later_setting_counts_only_where_it_changes_the_behaviour(monkeypatch):
    class LaterTraining(TrainSettings):
        averaging: bool = True

    class Later(Settings):
        train: LaterTraining = LaterTraining()

    monkeypatch.setattr(stored, "Settings", Later)
    monkeypatch.setitem(stored.ADDED, "train.averaging", False)
    old = stored.stored_settings(Settings().model_dump(mode="json"))
    assert not old.train.averaging
    assert stored.hashed_values(old) == stored.hashed_values(Settings())
    assert stored.hashed_values(Later())["train"]["averaging"]


def test_a_stored_run_is_finished_for_a_release_with_more_settings_and_other_defaults(tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/format-1.zip", tmp_path)
    shutil.copytree(ROOT / "platform", tmp_path / "omtseg", ignore=shutil.ignore_patterns("__pycache__"))
    source = tmp_path / "omtseg/config/settings.py"
    text = source.read_text().replace("frozen=True, allow_inf_nan=False)", "frozen=True)\n    later: int = 7")
    changed = text.replace("128", "96")
    assert "later" in changed and changed != text
    source.write_text(changed)
    before = {path.name for path in tmp_path.glob("run/*/*")}
    script = "from omtseg.jobs.train import train, Settings; assert Settings().train.later; train('phantoms', 'run')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    assert {path.name for folder in ("networks", "models") for path in tmp_path.glob(f"run/{folder}/*")} <= before
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["train"]["later"] == 7
