import os

import pytest

from tests.support.certificates import Authority


@pytest.fixture(autouse=True)
def no_settings_of_the_developer(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("STEPGATE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "authority")
