"""Names for results, from what they depend on."""

import hashlib
import json
from typing import Any


def key_of(*parts: Any) -> str:
    """A short name for a result, from everything that it depends on."""
    text = json.dumps(parts, sort_keys=True, default=lambda model: model.model_dump(mode="json"))
    return hashlib.sha256(text.encode()).hexdigest()[:20]
