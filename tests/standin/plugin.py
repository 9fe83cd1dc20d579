"""A test marked `standin` runs in another process, which has the stand-in driver. This one sees no GPU."""

import pytest

from convgen.measure.worker import Worker
from tests.standin import Card, environment, harness


def pytest_configure(config):
    config.addinivalue_line("markers", "standin(**card): runs with the stand-in driver, and this Card")


@pytest.fixture(scope="session")
def standin_variables(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("standin"))


@pytest.fixture(scope="session")
def standin_worker(standin_variables):
    with Worker(standin_variables) as worker:
        yield worker


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("standin")
    if marker is None:
        return None
    worker = pyfuncitem._request.getfixturevalue("standin_worker")
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    worker.call(600, harness.run, pyfuncitem.function, arguments, Card(**marker.kwargs))
    return True
