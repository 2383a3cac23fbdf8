"""The model that comes with omtseg. Its folder's README.md is its card."""

from pathlib import Path

from omtseg import storage

NAME = "included"
FOLDER = str(Path(__file__).with_name("included_model"))


def model_folder(model: str | None) -> str:
    """The absolute folder of a model. None and `included` are omtseg's own, and `./included` is a user's."""
    return FOLDER if model in (None, NAME) else storage.absolute(str(model))
