import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The folder that the user launches from."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder
