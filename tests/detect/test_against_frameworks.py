"""The comparison with Lightning and accelerate in benchmarks/ finds nothing unexplained."""

import pytest

from support import needs
from support.running import HOME, run


@pytest.mark.wheels
def test_lightning_and_accelerate_agree():
    needs.compiler()
    done = run(HOME / "benchmarks/frameworks.py", timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(" agree, 0 unexplained\n")
