import os

import pytest


@pytest.fixture
def launch(monkeypatch):
    """Sets these variables, and no other launcher's."""
    ours = "RANK", "WORLD_SIZE", "LOCAL_", "ENVIRONMENT", "SLURM_", "OMPI_", "PMI_"
    for name in [name for name in os.environ if name.startswith(ours)]:
        monkeypatch.delenv(name)

    def launch(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return launch
