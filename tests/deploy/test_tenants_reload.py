"""How a changed tenants file reaches a deployed server. test_compose.py has up.sh's part."""

import json
import re
import signal
import sys

import pytest

from tests.deploy.kubernetes import build
from tests.deploy.settings import image_stage
from tests.deploy.tools import DEPLOY, PATH, attempt, tool
from tests.service import harness
from tests.service.harness import Server, wait_until

RELOAD = DEPLOY / "kubernetes/tenants/reload.sh"

# Each pod's file is ./NAME, if it has one. A pod's script runs here, with `note` in place of `kill`.
KUBECTL = """#!/bin/sh
echo "$1 $2" >>namespaces
shift 2
case $1 in
    create) echo "$*" ;;
    replace) cat >replaced ;;
    get) echo "$*" >selected && printf 'pod/%s\\n' $PODS ;;
    exec)
        export POD="${2#pod/}"
        [ ! -f "$POD" ] || export ATTND_TENANTS="$POD"
        shift 7
        script=$(printf %s "$1" | sed s/kill/note/g) && shift
        sh -c 'note() { echo "$POD $* $(cat "$POD")" >>signals; }
               sleep() { [ "$POD" != late ] || cp new late; }
               '"$script" "$@"
        ;;
esac
"""


def test_sighup_passes_through_the_images_entry_point(tmp_path, monkeypatch):
    assert image_stage("cpu")["ENTRYPOINT"] == image_stage("cuda")["ENTRYPOINT"]
    init, *flags, program = json.loads(image_stage("cpu")["ENTRYPOINT"])
    monkeypatch.setattr(harness, "COMMAND", [tool(init), *flags, sys.executable, "-m", program, "serve"])
    (file := tmp_path / "tenants.toml").write_text('[search]\nkeys = ["old"]\n')
    # tini is not process 1 here. The variable lets it reap all the same.
    variables = {"ATTND_TENANTS": str(file), "TINI_SUBREAPER": "1"}
    with Server("--device", "cpu", "--workers", "1", ready=False, **variables) as server:

        def works(key):
            answer = server.http.get("/v1/explain?sq=1&sk=1", headers={"authorization": f"Bearer {key}"})
            return answer.status_code != 401

        try:
            assert works("old") and not works("new")
            file.write_text('[search]\nkeys = ["new"]\n')
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: works("new"))
            assert not works("old")
        finally:
            server.process.terminate()  # a kill would end tini alone
            status = server.process.wait(60)
    assert status == 0


@pytest.fixture
def reload(tmp_path):
    (tmp_path / "kubectl").write_text(KUBECTL)
    (tmp_path / "kubectl").chmod(0o755)
    for name, text in {"new": "new", "prompt": "new", "late": "old", "stuck": "old"}.items():
        (tmp_path / name).write_text(text)
    return lambda *words, pods="": attempt(RELOAD, *words, cwd=tmp_path, PATH=f"{tmp_path}:{PATH}", PODS=pods)


def test_a_pod_is_signalled_only_once_it_has_the_new_file(reload, tmp_path):
    done = reload("new", pods="prompt late")
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "signals").read_text() == "prompt -HUP 1 new\nlate -HUP 1 new\n"
    assert "secret generic attnd-tenants --from-file=tenants.toml=new " in (tmp_path / "replaced").read_text()

    replicas = build(DEPLOY / "kubernetes/base")["StatefulSet", "attnd"]
    labels = dict(re.findall(r"(app\S+?)=(\w+)", (tmp_path / "selected").read_text()))
    assert labels == replicas["spec"]["selector"]["matchLabels"]
    assert set((tmp_path / "namespaces").read_text().splitlines()) == {"-n attnd"}


def test_a_pod_that_cannot_take_it_is_named_and_holds_up_no_other(reload, tmp_path):
    done = reload("new", "other", pods="stuck without prompt")
    assert done.returncode == 1 and done.stderr.endswith(": pod/stuck pod/without\n")
    assert (tmp_path / "signals").read_text() == "prompt -HUP 1 new\n"
    assert set((tmp_path / "namespaces").read_text().splitlines()) == {"-n other"}


@pytest.mark.parametrize("words", [[], ["missing"], ["new", "a", "b"]])
def test_bad_arguments_change_nothing(reload, tmp_path, words):
    done = reload(*words)
    assert done.returncode == 2 and "usage" in done.stderr
    assert not (tmp_path / "namespaces").exists()
