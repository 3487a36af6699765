"""The Compose files and up.sh, as `docker compose config` reads them. No container starts."""

import json
import shutil
import stat
from pathlib import Path

import pytest
import yaml

from tests.deploy.proxy import START, Dns
from tests.deploy.settings import image_stage, settings_in
from tests.deploy.tools import DEPLOY, PATH, attempt, certificate, output, tool


@pytest.fixture
def folder(tmp_path):
    """A copy, without what up.sh or an operator may have left in this one."""
    ignored = shutil.ignore_patterns(*(DEPLOY / "compose/.gitignore").read_text().replace("/", "").split())
    return shutil.copytree(DEPLOY, tmp_path / "a clone/deploy", ignore=ignored) / "compose"


@pytest.fixture
def up(folder, tmp_path):
    """Runs up.sh on a host with four GPUs, whose `docker` only notes its arguments in ./calls."""
    programs = {"nvidia-smi": "seq 0 3", "docker": f'echo "$*" >>{tmp_path}/calls', "sleep": "true"}
    for name, line in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    return lambda *flags: attempt(folder / "up.sh", *flags, cwd=tmp_path, PATH=f"{tmp_path}:{PATH}")


def config(folder, *flags, **variables):
    done = attempt(tool("docker-compose"), *flags, "config", "--format", "json", cwd=folder, **variables)
    assert (done.returncode, done.stderr) == (0, "")
    project = json.loads(done.stdout)
    for service in project["services"].values():
        assert service["read_only"] and service["cap_drop"] == ["ALL"]
        assert all(Path(source).exists() for source in mounts(service).values() if source.startswith("/"))
    assert all(Path(secret["file"]).is_file() for secret in project.get("secrets", {}).values())
    return project["services"]


def mounts(service):
    return {volume["target"]: volume["source"] for volume in service["volumes"]}


def published(services):
    return {n: f"{p['host_ip']}:{p['published']}" for n, s in services.items() for p in s.get("ports", [])}


def gpus(service):
    (device,) = service["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])
    return device["device_ids"]


def targets(services, name):
    groups = yaml.safe_load(Path(mounts(services["prometheus"])["/etc/prometheus/targets"], name).read_text())
    return [target for group in groups for target in group["targets"]]


def test_one_gpu_with_monitoring_all_on_loopback(folder):
    services = config(folder)
    assert published(services) == {
        "attnd-0": "127.0.0.1:8000",
        "prometheus": "127.0.0.1:9090",
        "grafana": "127.0.0.1:3000",
    }
    replica = services["attnd-0"]
    assert gpus(replica) == ["0"]
    assert int(replica["shm_size"]) == 8 << 30
    assert (replica["build"]["context"], replica["build"]["target"]) == (str(folder.parents[1]), "cuda")
    assert mounts(replica) == {image_stage("cuda")["VOLUME"]: "kernels", "/var/lib/attnd": "attnd-0-state"}
    settings = settings_in("cuda", replica["environment"])
    assert (settings.state_dir, settings.host_cache_bytes) == ("/var/lib/attnd/state", 8 << 30)
    assert (settings.device, settings.host, settings.replica) == ("cuda", "0.0.0.0", "attnd-0")
    (scraped,) = yaml.safe_load((folder / "../prometheus/targets/replicas.yaml").read_text())
    assert scraped["targets"] == [f"attnd-0:{settings.port}"]


def test_grafana_is_led_to_prometheus_and_the_dashboard(folder):
    grafana = config(folder)["grafana"]
    files = {target: Path(source) for target, source in mounts(grafana).items()}
    sources, providers = (
        yaml.safe_load(files[f"/etc/grafana/provisioning/{kind}/attnd.yaml"].read_text())
        for kind in ("datasources", "dashboards")
    )
    assert [source["url"] for source in sources["datasources"]] == ["http://prometheus:9090"]
    path = providers["providers"][0]["options"]["path"]
    (dashboard,) = files[path].iterdir()
    assert grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"] == f"{path}/{dashboard.name}"


def test_the_cpu_variant_asks_for_no_gpu(folder):
    replica = config(folder, "-f", "compose.yaml", "-f", "cpu.yaml")["attnd-0"]
    assert (replica["image"], replica["build"]["target"]) == ("attnd:cpu", "cpu")
    assert "deploy" not in replica
    assert settings_in("cpu", replica["environment"]).device == "cpu"


def test_settings_come_from_the_two_files(folder):
    (folder / ".env").write_text(
        "GPU=3\nAPI_PORT=1\nPROMETHEUS_PORT=2\nGRAFANA_PORT=3\nSHM_SIZE=1gb\nRETENTION=1d"
    )
    (folder / "attnd.env").write_text("ATTND_CACHE_BYTES=1e9\nATTND_HOST_CACHE_BYTES=0")
    services = config(folder)
    assert sorted(published(services).values()) == ["127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3"]
    assert "--storage.tsdb.retention.time=1d" in services["prometheus"]["command"]
    replica = services["attnd-0"]
    assert (gpus(replica), int(replica["shm_size"])) == (["3"], 1 << 30)
    settings = settings_in("cuda", replica["environment"])
    assert (settings.cache_bytes, settings.host_cache_bytes) == (10**9, 0)


def test_up_starts_a_replica_for_each_gpu_one_at_a_time(folder, up, tmp_path):
    assert up().returncode == 0
    services, names = config(folder), [f"attnd-{n}" for n in range(4)]
    assert services.keys() == {*names, "proxy", "prometheus", "grafana"}
    assert published(services).keys() == {"proxy", "prometheus", "grafana"}
    for number, name in enumerate(names):
        assert gpus(services[name]) == [str(number)]
        settings = settings_in("cuda", services[name]["environment"])
        assert (settings.replica, settings.drain_notice_seconds, settings.drain_cache_seconds) == (
            name,
            5,
            300,
        )
        assert services[name]["stop_grace_period"] == "7m0s"
        assert mounts(services[name])[str(Path(settings.state_dir).parent)] == f"{name}-state"
        assert settings.drain_for == "unsaved"
    assert services["proxy"]["environment"]["PROXY_SLOTS"] == "4"
    assert targets(services, "replicas.yaml") == [f"{name}:8000" for name in names]
    assert targets(services, "proxy.yaml") == ["proxy" + services["proxy"]["environment"]["PROXY_ADMIN"]]

    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls[0] == "compose build"
    assert [call for call in calls if "attnd-" in call] == [f"compose up --wait {name}" for name in names]


def test_the_proxy_stays_as_it_is_while_replicas_leave(folder, up):
    assert up("--write-only").returncode == 0
    before = config(folder)
    assert up("--write-only", "--gpus", "0,GPU-5f3a").returncode == 0
    after = config(folder)
    assert before.keys() - after.keys() == {"attnd-2", "attnd-3"}
    assert gpus(after["attnd-1"]) == ["GPU-5f3a"]
    assert (after["proxy"], after["attnd-0"]) == (before["proxy"], before["attnd-0"])


def test_up_with_a_key_and_tls_and_then_a_new_key(folder, up, tmp_path):
    pem, key = certificate(tmp_path, "127.0.0.1"), tmp_path / "the key"
    pem.write_text(pem.read_text() + Path(f"{pem}.key").read_text())
    flags = "--write-only", "--cpu", "2", "--listen", "0.0.0.0", "--key-file", key.name, "--tls-file", pem
    projects = []
    for text in "the-first-key\n", "the-second-key\n":
        key.write_text(text)
        done = up(*flags)
        assert (done.returncode, done.stderr) == (0, "")
        projects.append(config(folder))
    before, services = projects
    assert not (tmp_path / "calls").exists()
    assert "the-second-key" not in json.dumps(services)
    assert stat.S_IMODE((folder / "generated").stat().st_mode) == 0o700
    assert published(services)["proxy"] == "0.0.0.0:8000"

    replica, proxy = services["attnd-1"], services["proxy"]
    assert "deploy" not in replica
    assert replica["environment"]["ATTND_API_KEY_FILE"] == replica["secrets"][0]["target"]
    assert proxy["environment"]["PROXY_TLS_FILE"] == proxy["secrets"][0]["target"]
    assert (
        settings_in("cpu", replica["environment"], folder / "generated/api-key").api_key == "the-second-key"
    )
    assert replica != before["attnd-1"]  # or Compose would keep the container, and its old key

    tool("haproxy")
    with Dns() as dns:
        here = {"PROXY_TLS_FILE": str(folder / "generated/tls.pem"), "PROXY_NAMESERVER": dns.address}
        output(START, "-c", TMPDIR=str(tmp_path), **proxy["environment"] | here)


def test_up_gives_changed_tenants_to_the_same_containers(folder, up, tmp_path):
    tenants, admin, copy = tmp_path / "the teams", tmp_path / "admin.key", folder / "generated/tenants.toml"
    flags = "--cpu", "2", "--listen", "0.0.0.0", "--tenants-file", tenants, "--admin-key-file", admin
    admin.write_text("the-admins-key\n")
    projects, inodes = [], set()
    for key in "the-first-key", "the-second-key":
        tenants.write_text(f'[search]\nkeys = ["{key}"]\n')
        (tmp_path / "calls").write_text("")
        assert up(*flags).returncode == 0
        assert copy.read_text() == tenants.read_text()
        projects.append(config(folder))
        inodes.add(copy.stat().st_ino)
    assert projects[0] == projects[1] and len(inodes) == 1  # a bind mount follows the inode
    assert [call for call in (tmp_path / "calls").read_text().splitlines() if "attnd-" in call] == [
        call
        for name in ("attnd-0", "attnd-1")
        for call in (f"compose up --wait {name}", f"compose exec -T {name} sh -c kill -HUP 1")
    ]
    replica = projects[0]["attnd-1"]
    mounted = {secret["source"]: secret["target"] for secret in replica["secrets"]}
    settings = settings_in("cpu", replica["environment"], folder / "generated/admin-key")
    assert mounted == {
        "tenants": settings.tenants,
        "admin-key": replica["environment"]["ATTND_ADMIN_KEY_FILE"],
    }
    assert (settings.admin_key, settings.api_key) == ("the-admins-key", None)

    admin.write_text("another-key\n")
    assert up(*flags).returncode == 0
    assert config(folder)["attnd-1"] != replica  # that key is read at start only
    assert up(*flags, "--key-file", admin).returncode == 0
    assert len(config(folder)["attnd-1"]["secrets"]) == 3
    assert up("--cpu", "2").returncode == 0
    assert "secrets" not in config(folder)["attnd-1"] and not copy.exists()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--gpus", "--gpus is ''"),
        ("--gpus 0,", "--gpus is '0,'"),
        ("--gpus 1,1", "each GPU once"),
        ("--cpu 0", "--cpu is '0'"),
        ("--cpu 1 --gpus 0", "not both"),
        ("--key-file missing", "--key-file is 'missing'"),
        ("--tenants-file missing", "--tenants-file is 'missing'"),
        ("--admin-key-file missing", "--admin-key-file is 'missing'"),
        ("--listen 0.0.0.0 --admin-key-file docker", "add --key-file or --tenants-file"),
        ("--tls-file docker", "both the certificate chain and its private key"),
        ("--listen 0.0.0.0", "add --key-file"),
        ("--drain-seconds 5m", "--drain-seconds is '5m'"),
        ("--gpu 0", "no option '--gpu'"),
    ],
)
def test_up_refuses_a_bad_option_before_it_writes(folder, up, flags, complaint):
    done = up(*flags.split())
    assert done.returncode == 2
    assert complaint in done.stderr
    assert not (folder / "compose.override.yaml").exists()


def test_up_says_when_there_is_no_gpu(up, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA-SMI has failed\nexit 9\n")
    done = up()
    assert done.returncode == 2
    assert "lists no GPU" in done.stderr
