"""The API key, the flags, and what the log holds."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

from attnd.cli import parse_settings
from attnd.ipc import commands
from tests.deploy.tools import tool
from tests.service.caches import Pool, Shape
from tests.service.harness import (
    COMMAND,
    EXAMPLE,
    Server,
    assert_error,
    environment,
    pack,
    python_path,
    read_answer,
    wait_until,
)

KEY = "k3y-from-a-file"
OPEN = {"/health/live", "/health/ready", "/metrics", "/v2/health/live", "/v2/health/ready"}
OPEN |= {"/v2/models/attention/ready", "/v2/models/attention/versions/1/ready", "/v1/replicas"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    file = tmp_path_factory.mktemp("key") / "key.txt"
    file.write_text(f"{KEY}\r\n", encoding="utf-8-sig")
    flags = ["--api-key-file", str(file), "--log-level", "debug", "--device", "cpu"]
    with Server(*flags, PYTHONPATH=python_path("altered_server")) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


def entries(server):
    """Fails unless every line is a JSON object."""
    lines = [json.loads(line) for line in server.log().rpartition("\n")[0].splitlines()]
    assert all({"time", "level", "logger", "pid", "message"} <= line.keys() for line in lines)
    return lines


def logged(server, response):
    """The lines of a request, once the last has been written."""

    def its_lines():
        found = [e for e in entries(server) if e.get("request_id") == response.headers["x-request-id"]]
        return any("status" in entry for entry in found) and found

    return wait_until(its_lines)


def test_every_route_needs_the_key_before_anything_else(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    with Pool(guarded) as pool:
        cache = pool.create(3)
        for template in paths.keys() - OPEN:
            for method in [*paths[template], "put"]:
                for key in "", KEY[:-1], KEY.upper():
                    headers = {"authorization": f"Bearer {key}".strip(), "x-attnd-replica": "other"}
                    path = template.format(id=cache.id)
                    response = guarded.http.request(method, path, json={"length": 0}, headers=headers)
                    assert_error(response, 401, "unauthorized")
        assert cache.try_get().json()["lengths"] == [3]
    assert guarded.post(EXAMPLE, headers={"authorization": f"bearer  {KEY}"}).status_code == 200
    assert_error(guarded.post(EXAMPLE, headers={"authorization": b"Bearer \xff"}), 401, "unauthorized")


def test_no_child_has_the_key_among_its_arguments(guarded):
    assert not any(KEY in " ".join(child.cmdline()) for child in guarded.children())


def test_requests_and_refusals_are_logged_by_id(guarded):
    with guarded.open_request(b"", "many") as connection:
        unparsed = read_answer(connection)
    for response, level, route, code in [
        (guarded.post(EXAMPLE), "DEBUG", "/v1/attention", None),
        (guarded.post(EXAMPLE | {"mask": "x"}), "INFO", "/v1/attention", "invalid_request"),
        (guarded.http.get("/v1/caches/none"), "INFO", "/v1/caches/{id}", "cache_not_found"),
        (unparsed, "INFO", "unmatched", "unreadable_body"),
    ]:
        (entry,) = logged(guarded, response)
        wanted = {"level": level, "route": route, "code": code, "status": response.status_code}
        assert wanted.items() <= entry.items()


def test_only_refusals_are_logged_by_default(server):
    good = server.post(EXAMPLE)

    def refusal_is_logged():  # not the first, if an earlier test has used up this second's lines
        return server.post(b"{").headers["x-request-id"] in server.log()

    wait_until(refusal_is_logged)
    assert f'"{good.headers["x-request-id"]}"' not in server.log()
    assert entries(server)


@pytest.mark.parametrize(
    ("scale", "padding"), [(201, 0), (202, 0), (202, 200_000)], ids=["engine", "worker", "offload"]
)
def test_a_failure_in_any_process_is_logged_by_id_with_no_secret(guarded, scale, padding):
    with Pool(guarded) as pool:
        cache = pool.create(kv_heads=1, head_dim=2, v_head_dim=2, dtype="float32")
        body = EXAMPLE | {"v": [[7654321, 2], [3, 4]], "scale": scale, "caches": [cache.id]}
        response = guarded.post(json.dumps(body).encode() + b" " * padding)
        assert guarded.http.get(f"{cache.path}/export").status_code == 200
    assert_error(response, 500, "engine_fault", "log")
    failure, summary = logged(guarded, response)
    assert "KeyError" in failure["exception"] and failure["level"] == summary["level"] == "ERROR"
    assert (failure["pid"] == guarded.engine().pid) == (scale == 201)
    for secret in KEY, cache.id.partition(".")[2], "7654321":
        assert secret not in guarded.log()


def test_an_uncaught_exception_is_a_line_of_json():
    script = (
        "import threading; from attnd.logs import configure_logging; configure_logging('info'); "
        "thread = threading.Thread(target=lambda: 1 / 0); thread.start(); thread.join(); [][0]"
    )
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True).stderr.splitlines()
    assert [json.loads(line)["exception"].splitlines()[-1][:5] for line in lines] == ["ZeroD", "Index"]


def test_a_callers_text_stays_text(guarded):
    odd = '"}\r\n{"level":"ERROR"}\x1b[2J</title><script>'
    tag = '"},{"a":"<b>\\'
    responses = [
        guarded.post(EXAMPLE | {odd: 1}, headers={"x-request-id": tag}),
        guarded.post(EXAMPLE | {"caches": [odd]}),
        guarded.http.get("/v1/caches/%0d%0ax-evil:%201"),
        guarded.http.get("/v1/explain", params={"mask": odd, "sq": 1, "sk": 1}),
        guarded.post(EXAMPLE, headers={"x-request-id": b"\xff\x9b", "x-attnd-replica": b"\xff<b>"}),
    ]
    assert responses[0].headers["x-request-id"] == tag
    for response in responses:
        assert response.is_client_error and response.headers["content-type"] == "application/json"
        assert response.json()["error"].isprintable() and "x-evil" not in response.headers
        assert len(logged(guarded, response)) == 1
    assert "script" not in guarded.log() and "evil" not in guarded.log()

    mask = '{"type": "chunked", "size": 2, "align": "top_left"}'
    params, headers = {"mask": mask, "sq": 4, "sk": 4}, {"accept": "image/svg+xml"}
    picture = ElementTree.fromstring(guarded.http.get("/v1/explain", params=params, headers=headers).text)
    assert mask.replace(" ", "") in picture[0].text and not len(picture[0])


def test_the_counts_of_caches_and_tensors_are_bounded(guarded):
    """This server has 8 for 65,536."""
    assert commands.MAX_CACHES == commands.MAX_TENSORS == 65536
    with Pool(guarded) as pool:
        caches = [pool.create() for _ in range(8)]
        file = guarded.http.get(f"{caches[0].path}/export").content
        imported = guarded.http.post("/v1/caches/import", content=file)
        for response in pool.try_create(Shape()), caches[0].try_fork(), imported:
            assert_error(response, 507, "cache_full", "8 caches")
        guarded.http.delete(caches[0].path)
        pool.create()

        refs = [pool.upload(x=torch.tensor([float(n)]))["x"] for n in range(9)]
        too_many = pack({str(n): torch.tensor([-1.0 - n]) for n in range(9)})
        assert_error(guarded.http.post("/v1/tensors", content=too_many), 507, "cache_full")
        assert [guarded.http.delete(f"/v1/tensors/{ref}").status_code for ref in refs] == [404] + [204] * 8


@pytest.mark.parametrize(
    ("flags", "warns"),
    [(["--host", "0.0.0.0"], True), (["--host", "0.0.0.0", "--api-key", KEY], False), ([], False)],
)
def test_a_public_address_with_no_key_gets_a_warning(flags, warns):
    """In a network of its own, which nobody can reach."""
    apart = [tool("unshare"), "--map-root-user", "--net"] if flags else []
    if apart and subprocess.run([*apart, "true"]).returncode:
        pytest.skip("needs a network namespace")
    command = [*apart, *COMMAND, "--port", "0", "--workers", "1", "--device", "cpu", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment()) as process:
        try:
            assert "listening on" in process.stderr.readline()
        finally:
            process.terminate()
        lines = [json.loads(line) for line in process.stderr]
    assert any(line["level"] == "WARNING" and "--api-key" in line["message"] for line in lines) == warns


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("text", ["{}", "{}\n", " {} \r\n\r\n"])
def test_a_key_file_as_editors_save_it(tmp_path, encoding, text):
    (file := tmp_path / "key").write_bytes(text.format(KEY).encode(encoding))
    settings = parse_settings(["serve"], {"ATTND_API_KEY_FILE": str(file)})
    assert settings.api_key == KEY and KEY not in repr(settings)


def test_either_flag_wins_over_both_variables(tmp_path):
    (file := tmp_path / "key").write_text(KEY)
    variables = {"ATTND_API_KEY": "other", "ATTND_API_KEY_FILE": str(tmp_path / "missing")}
    for flags in ["--api-key", KEY], ["--api-key-file", str(file)]:
        assert parse_settings(["serve", *flags], variables).api_key == KEY


def refusal(capsys, flags, variables):
    with pytest.raises(SystemExit, match="2"):
        parse_settings(["serve", *flags], variables)
    return capsys.readouterr().err.splitlines()[-1]


def test_two_keys_are_refused(capsys, tmp_path):
    (file := tmp_path / "key").write_text(KEY)
    assert "twice" in refusal(capsys, ["--api-key", "a", "--api-key-file", str(file)], {})
    assert "twice" in refusal(capsys, [], {"ATTND_API_KEY": "a", "ATTND_API_KEY_FILE": str(file)})


@pytest.mark.parametrize(
    "content", [None, "", "\n", f"{KEY}\nsecond", f"Bearer {KEY}", f"{KEY}é", KEY * 5000], ids=range(7)
)
def test_a_bad_key_file_never_opens_the_server_and_is_not_echoed(capsys, tmp_path, content):
    file = tmp_path / KEY
    if content is not None:
        file.write_text(content, encoding="utf-8")
    for flags, variables, named in [
        (["--api-key-file", str(file)], {}, "--api-key-file"),
        ([], {"ATTND_API_KEY_FILE": str(file)}, "ATTND_API_KEY_FILE"),
    ]:
        message = refusal(capsys, flags, variables)
        assert named in message and KEY not in message


@pytest.mark.parametrize(
    ("name", "good", "wanted", "bad"),
    [
        ("workers", "3", 3, ["0", "65", "1.5", "auto"]),
        ("stall-seconds", "2.5", 2.5, ["0", "nan", "inf", "30s"]),
        ("hang-seconds", "60", 60, ["0", "-1", "nan"]),
        ("spin-seconds", "0", 0, ["2", "-0.1", "nan"]),
        ("log-level", "DEBUG", "debug", ["loud", "10"]),
        ("cache-bytes", "2e9", 2 * 10**9, ["-1", "1GiB", "0.5", "1e99"]),
    ],
)
def test_flags_take_good_values_and_name_bad_ones(capsys, name, good, wanted, bad):
    field = name.replace("-", "_")
    variable = f"ATTND_{field.upper()}"
    assert getattr(parse_settings(["serve", f"--{name}", good], {}), field) == wanted
    assert getattr(parse_settings(["serve"], {variable: good}), field) == wanted
    for value in *bad, "":
        assert f"--{name}:" in refusal(capsys, [f"--{name}={value}"], {})
        assert variable in refusal(capsys, [], {variable: value})
