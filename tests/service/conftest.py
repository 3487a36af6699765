import pytest
import torch

from attnd.ipc.shared_state import REFUSED_AT, SharedState
from tests.service.caches import Pool
from tests.service.faults import faulty_server, gated
from tests.service.harness import Server


def assert_no_faults(running):
    assert running.metric("attnd_engine_restarts_total") == 0
    assert running.metric("attnd_requests_total", status="500") == 0


@pytest.fixture(scope="session")
def server():
    """On the GPU if there is one. Tests leave it idle and ready."""
    with Server("--shared-memory", "all") as running:
        yield running
        assert_no_faults(running)
        running.wait_idle()


@pytest.fixture(scope="session")
def info(server):
    return server.http.get("/v1/info").json()


@pytest.fixture(scope="session")
def cramped():
    """A second replica, whose pool and limits are soon reached."""
    limits = ["--cache-bytes", str(1 << 20), "--max-body-bytes", "4e6", "--max-flops", "2e9"]
    with Server("--replica", "cramped", *limits) as running:
        yield running
        assert_no_faults(running)
        running.wait_idle()


@pytest.fixture(scope="session")
def shared_fragile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fragile")
    flags = ["--stall-seconds", "3", "--max-queue-requests", "16", "--max-queue-bytes", "4e8"]
    with faulty_server(folder, *flags, keep_alive=False) as running:
        yield running, folder
        assert_no_faults(running)
        assert "Traceback" not in running.log()


@pytest.fixture
def fragile(shared_fragile):
    """A server with little patience and a short queue, whose workers may be killed; and its folder."""
    server, _ = shared_fragile
    SharedState(server.arena).server[REFUSED_AT] = (
        0  # or an earlier test's refusals would shorten its patience
    )
    with gated(*shared_fragile) as pair:
        yield pair


@pytest.fixture(autouse=True)
def one_thread():
    """The tests' tensors are small, and torch's threads would spin on the cores that the server needs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def pool(server):
    with Pool(server) as its_pool:
        yield its_pool


@pytest.fixture
def small_pool(cramped):
    with Pool(cramped) as its_pool:
        yield its_pool


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A shared server outlives the test, so its log is not in the captured output."""
    report = yield
    if report.failed and report.when == "call":
        for value in item.funcargs.values():
            if isinstance(running := value[0] if isinstance(value, tuple) and value else value, Server):
                report.sections.append(("server log", running.log()[-2500:]))
    return report
