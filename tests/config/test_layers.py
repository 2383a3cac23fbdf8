import re
from pathlib import Path

import pytest

from omtseg.config import layers
from omtseg.config.settings import Settings
from omtseg.errors import InputError
from omtseg.models.assembly import check_settings
from omtseg.runs.configuration import Configuration


def resolved(*overrides, preset="cpu", config=None):
    return Configuration(preset, config and str(config), overrides).resolve()


@pytest.mark.parametrize("name", layers.preset_names())
def test_every_preset_can_work(name):
    settings = layers.preset(name)
    check_settings(settings)
    assert settings != Settings()


def test_values_are_read_as_people_type_them():
    settings = resolved("omt.gammas=1,2", "net0.gammas=1.5", "data.modalities=[t2, flair]", "train.learning_rate=1e-4")
    assert (settings.omt.gammas, settings.net0.gammas) == ((1, 2), (1.5,))
    assert (settings.data.modalities, settings.train.learning_rate) == (("t2", "flair"), 1e-4)


def test_a_dotted_term_adds_to_the_loss_and_a_mapping_replaces_it(tmp_path):
    assert resolved("loss.focal=2").loss == {"dice": 1, "cross_entropy": 1, "focal": 2}
    (tmp_path / "c.yaml").write_text("loss: {focal: 2}\nomt: {size: 32}\nomt.blur: 3\n", encoding="utf-8-sig")
    settings = resolved("omt.size=48", config=tmp_path / "c.yaml")
    assert (settings.loss, settings.omt.size, settings.omt.blur) == ({"focal": 2}, 48, 3)


def test_asking_for_epochs_lifts_the_presets_time_limit():
    assert resolved().train.max_minutes
    assert resolved("train.epochs=900").train.max_minutes is None
    assert resolved("train.epochs=900", "train.max_minutes=5").train.max_minutes == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["omt.szie=3"], "Did you mean omt.size"),
        (["omt.size"], "KEY=VALUE"),
        (["omt.size=big"], "omt.size cannot be 'big'"),
        (["omt.size.x=1"], "single value"),
        (["train.learning_rate=.nan"], "train.learning_rate"),
        (["omt.partitions=11"], "neither mesh nor steps"),
        (["omt.size=60"], "multiple of 16"),
        (["network.name=dense-2d"], "view.name=slices"),
        (["view.name=slices"], "3D view"),
        (["view.name=patches", "view.phases=2"], "cannot magnify"),
        (["view.name=nothing"], "Unknown view"),
        (["loss.dise=1"], "unknown loss term"),
        (["augment.orientations=none"], "learns only 1"),
        (["network.name=os:system"], "--trust-code"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(overrides, message):
    with pytest.raises(InputError, match=message):
        settings = resolved(*overrides)
        Configuration().require_trusted(settings)  # as if a stored run had named them
        check_settings(settings)


def test_on_a_cluster_the_preset_must_be_named(monkeypatch):
    monkeypatch.delenv("OMTSEG_NO_RAY")
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with pytest.raises(InputError, match="--preset"):
        Configuration().resolve()


def test_the_manual_lists_every_setting():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    listed = {
        key.replace("*.", f"{section}.") for key in re.findall(r"`([\w.*]+)`", page) for section in ("train", "net0")
    }
    assert set(layers.flatten(Settings().model_dump())) <= listed
