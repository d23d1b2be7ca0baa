import pytest

from tests.support.models import write_servable_model


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return write_servable_model(tmp_path_factory.mktemp("model"))
