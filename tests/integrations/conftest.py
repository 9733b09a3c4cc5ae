import pytest


@pytest.fixture
def runs(tmp_path):
    """Starts coordinators in this process, and ends them with the test."""
    from tests.integrations.runs import Runs

    with Runs(tmp_path) as made:
        yield made


@pytest.fixture
def forks(tmp_path):
    from tests.integrations.forked import Forks

    with Forks(tmp_path) as made:
        yield made
