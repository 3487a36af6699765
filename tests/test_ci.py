"""What CI runs, what it samples, and which skips it accepts."""

import socket

import pytest

from tests import hub, sampling
from tests.deploy.tools import ROOT, output, tool

CASES = """
import pytest

@pytest.mark.sampled(3)
@pytest.mark.parametrize("n", range(7))
def test_many(n): pass

@pytest.mark.sampled(3)
@pytest.mark.parametrize("n", range(2))
def test_few(n): pass
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """pytest with our plugins, on a folder of its own."""
    for name in sampling.VARIABLE, "CI":
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    pytester.makeini("[pytest]\nmarkers =\n  slow\n  sampled")
    return lambda *flags: pytester.runpytest_subprocess("-p", "tests.sampling", "-p", "tests.skips", *flags)


def passed(result):
    assert result.ret == 0
    return {line.partition("::")[2] for line in result.outlines if line.startswith("PASSED")}


def test_the_samples_cover_every_case_and_leave_no_test_out(run, pytester, monkeypatch):
    pytester.makepyfile(CASES)
    samples = []
    for number in range(3):
        monkeypatch.setenv(sampling.VARIABLE, str(number))
        samples.append(passed(run("-m", "not slow", "-rp")))
        assert samples[-1] == {*(f"test_many[{n}]" for n in range(number, 7, 3)), f"test_few[{number % 2}]"}
    assert len(set.union(*samples)) == 9


def test_the_sample_follows_the_commit_in_every_worker(run, pytester):
    pytester.makepyfile(CASES)
    run().stdout.fnmatch_lines([f"*{sampling.VARIABLE}=0"])  # with no checkout
    git = tool("git"), "-C", pytester.path, "-c", "user.name=test", "-c", "user.email=test@example.com"
    output(*git, "init")
    output(*git, "commit", "--allow-empty", "--message", "Start")
    number = int(output(*git, "rev-parse", "HEAD")[:6], 16)
    result = run("-p", "xdist.plugin", "--numprocesses", "2", "-m", "not slow", "-rp")
    result.stdout.fnmatch_lines([f"*{sampling.VARIABLE}={number}"])
    assert passed(result) == {
        *(f"test_many[{n}]" for n in range(number % 3, 7, 3)),
        f"test_few[{number % 2}]",
    }


def test_in_ci_only_what_cannot_be_installed_may_skip(run, pytester, monkeypatch):
    pytester.makepyfile(
        test_package="import pytest; pytest.importorskip('no_such_package')",
        test_others="""
        import pytest

        @pytest.fixture
        def program(): pytest.skip("needs haproxy")

        def test_in_a_fixture(program): pass
        def test_in_the_test(): pytest.skip("needs jq")
        def test_hub(): pytest.skip("needs a model hub: none")

        @pytest.mark.skip(reason="needs an NVIDIA GPU")
        def test_gpu(): pass
        """,
    )
    run().assert_outcomes(skipped=5)
    monkeypatch.setenv("CI", "true")
    result = run("--continue-on-collection-errors")
    result.assert_outcomes(skipped=2, failed=1, errors=2)
    result.stdout.fnmatch_lines(["*no_such_package*", "*needs haproxy*", "*needs jq*"])


def test_with_no_hub_a_test_skips_with_the_reason(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda *_: url)
        monkeypatch.setattr(hub, "_obstacle", hub._obstacle.__wrapped__)
        with pytest.raises(pytest.skip.Exception, match=f"needs a model hub: {url} gave ConnectError"):
            hub.require_hub()


def test_the_workflow_is_valid_and_calls_the_script():
    workflow = ROOT / ".github/workflows/ci.yml"
    assert output(tool("actionlint"), workflow) == ""
    assert "run: .ci/run\n" in workflow.read_text()
