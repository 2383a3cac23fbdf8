import os
import subprocess
import sys


def test_one_case_loads_no_library_that_it_does_not_need(phantoms, trained_run, tmp_path):
    arguments = ["predict", trained_run / "model", phantoms / "phantom-0-000", tmp_path]
    environment = {name: value for name, value in os.environ.items() if name != "OMTSEG_NO_RAY"}
    command = [sys.executable, "-X", "importtime", "-m", "omtseg", *arguments]
    log = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    # An import that was only tried is listed too, but none of its parts are.
    modules = {line.rpartition("|")[2].strip() for line in log.splitlines() if line.startswith("import time:")}
    assert "torch.nn" in modules
    for library in ("ray", "numba", "monai", "pyarrow", "botocore", "pydicom", "SimpleITK", "scipy.stats", "sympy"):
        assert not any(module.startswith(f"{library}.") for module in modules), library
