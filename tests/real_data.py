"""Where the optional real scans are. Tests that need them skip when they are absent."""

import os
from pathlib import Path

import pytest

REFERENCE = Path(os.environ.get("OMTSEG_REFERENCE", Path(__file__).parents[2] / "shared"))
DATA = REFERENCE / "data"
needs_real_data = pytest.mark.skipif(not DATA.is_dir(), reason="real scans are absent: set OMTSEG_REFERENCE")
