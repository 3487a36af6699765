"""The manifests against Kubernetes's schemas, and against each other, the image and the proxy."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import kubernetes_validate
import pytest

from tests.deploy.kubernetes import api_server, build
from tests.deploy.proxy import Dns
from tests.deploy.queries import DASHBOARD
from tests.deploy.settings import image_stage, settings_in
from tests.deploy.tools import DEPLOY, PATH, Daemon, attempt, certificate, output, poll, tool

OPERATORS_KINDS = {"ServiceMonitor", "PodMonitor", "PrometheusRule", "ScaledObject"}
REPLICAS, PROXY = ("StatefulSet", "attnd"), ("Deployment", "attnd-proxy")


@pytest.fixture(scope="module")
def shipped():
    return build(DEPLOY / "kubernetes")


@pytest.fixture(scope="module")
def altered(tmp_path_factory):
    """With TLS and tenants, and in another namespace."""
    folder = shutil.copytree(DEPLOY, tmp_path_factory.mktemp("altered") / "deploy") / "kubernetes"
    file = folder / "kustomization.yaml"
    file.write_text(file.read_text().replace("# - t", "- t").replace("namespace: attnd", "namespace: other"))
    return build(folder)


def pod(workload):
    spec = workload["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    return spec, container, {entry["name"]: entry.get("value") for entry in container["env"]}


def selected(objects, labels):
    """The one workload whose pods have them."""
    (key,) = (
        k
        for k in (REPLICAS, PROXY)
        if labels.items() <= objects[k]["spec"]["template"]["metadata"]["labels"].items()
    )
    return key


def secret_files(spec, container):
    """Each path in the container, with its Secret and key."""
    secrets = {volume["name"]: volume["secret"] for volume in spec["volumes"] if "secret" in volume}
    return {
        f"{mount['mountPath']}/{item['path']}": (secret["secretName"], item["key"])
        for mount in container["volumeMounts"]
        if (secret := secrets.get(mount["name"]))
        for item in secret["items"]
    }


def test_built_in_kinds_match_their_schemas(shipped, altered):
    assert {kind for kind, _ in shipped} >= OPERATORS_KINDS
    for found in *shipped.values(), altered[PROXY], altered[REPLICAS]:
        if found["kind"] not in OPERATORS_KINDS:
            assert kubernetes_validate.validate(found, "1.34", strict=True) == "1.34"
    with pytest.raises(kubernetes_validate.ValidationError, match="minReadySecond"):
        misspelt = shipped[PROXY] | {"spec": shipped[PROXY]["spec"] | {"minReadySecond": 1}}
        kubernetes_validate.validate(misspelt, "1.34", strict=True)


def test_a_pod_has_one_gpu_the_key_and_time_to_retire(shipped, tmp_path):
    spec, container, variables = pod(shipped[REPLICAS])
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert secret_files(spec, container) == {variables["ATTND_API_KEY_FILE"]: ("attnd-api-key", "key")}
    assert container["env"][0] == {
        "name": "ATTND_REPLICA",
        "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}},
    }

    (tmp_path / "key").write_text("the-key")
    settings = settings_in("cuda", variables | {"ATTND_REPLICA": "attnd-0"}, tmp_path / "key")
    assert (settings.api_key, settings.port) == ("the-key", container["ports"][0]["containerPort"])
    assert (
        0
        < settings.drain_notice_seconds
        < settings.drain_cache_seconds
        < spec["terminationGracePeriodSeconds"]
    )

    image, claims = image_stage("cuda"), shipped[REPLICAS]["spec"]["volumeClaimTemplates"]
    for claim, path in zip(claims, (image["VOLUME"], os.path.dirname(settings.state_dir)), strict=True):
        assert {"name": claim["metadata"]["name"], "mountPath": path} in container["volumeMounts"]
    assert set(shipped[REPLICAS]["spec"]["persistentVolumeClaimRetentionPolicy"].values()) == {"Retain"}
    assert container["resources"]["limits"]["memory"] == f"{20 + (settings.host_cache_bytes >> 30)}Gi"
    assert settings.drain_for == "all"  # since the autoscaler may take a pod away for good
    assert image["USER"] == "{runAsUser}:{fsGroup}".format(**spec["securityContext"])
    probes = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert probes == ["/health/live", "/health/live", "/health/ready"]


def test_tenants_and_the_admin_key_come_from_secrets_that_follow_changes(altered, tmp_path):
    spec, container, variables = pod(altered[REPLICAS])
    (tmp_path / "key").write_text("the-key")
    settings = settings_in("cuda", variables | {"ATTND_REPLICA": "attnd-0"}, tmp_path / "key")
    assert settings.admin_key == "the-key"
    assert secret_files(spec, container) == {
        settings.tenants: ("attnd-tenants", "tenants.toml"),
        variables["ATTND_ADMIN_KEY_FILE"]: ("attnd-admin-key", "key"),
        variables["ATTND_API_KEY_FILE"]: ("attnd-api-key", "key"),
    }
    assert not any("subPath" in mount for mount in container["volumeMounts"])


def test_selectors_and_port_names_find_their_pods(shipped):
    def spec(*key):
        return shipped[key]["spec"]

    def assert_leads_to(workload, labels, port):
        assert selected(shipped, labels) == workload
        assert port in [each["name"] for each in pod(shipped[workload])[1]["ports"]]

    for name, workload in ("attnd", PROXY), ("attnd-replicas", REPLICAS):
        assert_leads_to(
            workload, spec("Service", name)["selector"], spec("Service", name)["ports"][0]["targetPort"]
        )
    for workload in REPLICAS, PROXY:
        assert (
            selected(shipped, spec("PodDisruptionBudget", workload[1])["selector"]["matchLabels"]) == workload
        )
    monitor = spec("PodMonitor", "attnd-proxy")
    assert_leads_to(PROXY, monitor["selector"]["matchLabels"], monitor["podMetricsEndpoints"][0]["port"])

    monitor, service = spec("ServiceMonitor", "attnd"), shipped["Service", "attnd-replicas"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]


@pytest.mark.parametrize(
    ("namespace", "source", "reaches"),
    [
        ("other", PROXY, {"http", "api"}),
        ("other", REPLICAS, {"api"}),
        ("other", None, {"api"}),
        ("monitoring", None, {"http", "api", "admin"}),
        ("tenant", PROXY, {"api"}),  # a proxy's labels, in a namespace that is not ours
    ],
)
def test_the_network_policies_let_in_only_who_must_come(altered, namespace, source, reaches):
    labels = altered[source]["spec"]["template"]["metadata"]["labels"] if source else {}

    def admits(peer):
        ((kind, selector),) = peer.items()
        if kind == "namespaceSelector":
            return selector["matchLabels"] == {"kubernetes.io/metadata.name": namespace}
        return namespace == "other" and selector["matchLabels"].items() <= labels.items()

    ports = set()
    for workload in REPLICAS, PROXY:
        policy = altered["NetworkPolicy", workload[1]]["spec"]
        assert selected(altered, policy["podSelector"]["matchLabels"]) == workload
        assert policy["policyTypes"] == ["Ingress"]
        for rule in policy["ingress"]:
            named = {entry["port"] for entry in rule["ports"]}
            assert named <= {port["name"] for port in pod(altered[workload])[1]["ports"]}
            ports |= named if "from" not in rule or any(map(admits, rule["from"])) else set()
    assert ports == reaches


def test_a_pod_is_not_ready_until_dns_has_forgotten_its_old_address(shipped):
    probe = pod(shipped[REPLICAS])[1]["readinessProbe"]
    assert (probe["successThreshold"] - 1) * probe["periodSeconds"] >= 45


def test_each_workload_is_left_to_its_autoscaler(shipped):
    for kind, workload in ("ScaledObject", REPLICAS), ("HorizontalPodAutoscaler", PROXY):
        target = shipped[kind, workload[1]]["spec"]["scaleTargetRef"]
        assert (target["kind"], target["name"]) == workload
        assert "replicas" not in shipped[workload]["spec"]


def test_the_proxy_has_a_name_for_every_pod_even_while_it_retires(shipped):
    *_, variables = pod(shipped[PROXY])
    assert shipped["ScaledObject", "attnd"]["spec"]["maxReplicaCount"] <= int(variables["PROXY_SLOTS"])

    name = shipped[REPLICAS]["spec"]["serviceName"]
    service = shipped["Service", name]["spec"]
    assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
    assert (
        variables["PROXY_SUFFIX"] == f".{name}.$(NAMESPACE).svc.cluster.local:{service['ports'][0]['port']}"
    )


def test_haproxy_accepts_the_config_map_and_the_tls_secret(altered, tmp_path):
    tool("haproxy")
    spec, container, variables = pod(altered[PROXY])
    path = variables["PROXY_TLS_FILE"]
    assert secret_files(spec, container) == {
        path: ("attnd-tls", "tls.crt"),
        f"{path}.key": ("attnd-tls", "tls.key"),
    }
    (name,) = (volume["configMap"]["name"] for volume in spec["volumes"] if "configMap" in volume)
    for file, text in altered["ConfigMap", name]["data"].items():
        (tmp_path / file).write_text(text)
    variables = {name: text.replace("$(NAMESPACE)", "other") for name, text in variables.items() if text}
    with Dns() as dns:
        variables |= {
            "PROXY_TLS_FILE": str(certificate(tmp_path, "127.0.0.1")),
            "PROXY_NAMESERVER": dns.address,
        }
        output(
            "sh",
            tmp_path / os.path.basename(container["command"][1]),
            "-c",
            TMPDIR=str(tmp_path),
            **variables,
        )


def test_all_follows_the_namespace(altered):
    assert {found["metadata"].get("namespace", found["metadata"]["name"]) for found in altered.values()} == {
        "other"
    }
    assert (
        '{namespace="other"}' in altered["ScaledObject", "attnd"]["spec"]["triggers"][0]["metadata"]["query"]
    )


def test_grafana_gets_the_dashboard(shipped):
    assert json.loads(shipped["ConfigMap", "attnd-dashboard"]["data"]["attnd.json"]) == DASHBOARD


def test_the_base_needs_no_operator():
    kinds = {kind for kind, _ in build(DEPLOY / "kubernetes/base")}
    assert "StatefulSet" in kinds
    assert not kinds & OPERATORS_KINDS


@pytest.mark.slow
@pytest.mark.parametrize("with_operators", [False, True])
def test_a_real_api_server_takes_every_object_and_pod(shipped, altered, tmp_path, with_operators):
    """KUBERNETES_CRDS names a folder with the definitions of the Prometheus Operator's and KEDA's kinds."""
    if with_operators and not os.environ.get("KUBERNETES_CRDS"):
        pytest.skip("needs KUBERNETES_CRDS")
    with api_server(tmp_path) as kubectl:

        def apply(*objects):
            (tmp_path / "list.json").write_text(
                json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
            )
            return attempt(*kubectl, "apply", "--validate=strict", "-f", tmp_path / "list.json")

        if with_operators:
            output(*kubectl, "create", "-f", os.environ["KUBERNETES_CRDS"])
            output(*kubectl, "wait", "--for=condition=established", "crd", "--all")
        for objects in shipped, altered:
            items = [
                found for found in objects.values() if with_operators or found["kind"] not in OPERATORS_KINDS
            ]
            # The namespace judges pods by the restricted standard, and only warns of their templates.
            for workload in objects[REPLICAS], objects[PROXY]:
                spec = workload["spec"]["template"]["spec"]
                claims = [
                    claim["metadata"]["name"] for claim in workload["spec"].get("volumeClaimTemplates", [])
                ]
                volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
                spec = spec | {"volumes": spec["volumes"] + volumes}
                items.append(
                    {"apiVersion": "v1", "kind": "Pod", "metadata": workload["metadata"], "spec": spec}
                )
            done = apply(*items)
            assert (done.returncode, done.stdout.count(" created")) == (0, len(items)), done.stderr

        lax = items[-1] | {
            "metadata": items[-1]["metadata"] | {"name": "lax"},
            "spec": spec | {"securityContext": {}},
        }
        assert "violates PodSecurity" in apply(lax).stderr
        if with_operators:
            for found in (found for found in altered.values() if found["kind"] in OPERATORS_KINDS):
                assert "misspelt" in apply(found | {"spec": found["spec"] | {"misspelt": 1}}).stderr


@pytest.mark.slow
def test_real_controllers_keep_a_pod_that_is_scaled_away_in_dns(tmp_path):
    """The test plays the scheduler and the node. DNS serves the ready endpoints, by host name."""
    flags = "--controllers=statefulset,endpointslice", "--leader-elect=false", "--secure-port=0"
    with (
        api_server(tmp_path) as kubectl,
        Daemon(tool("kube-controller-manager"), f"--kubeconfig={tmp_path}/kubeconfig", *flags),
    ):

        def run(*arguments):
            return output(*kubectl, "--namespace=attnd", *arguments)

        def create(kind, name, **fields):
            found = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
            (tmp_path / "new.json").write_text(json.dumps(found))
            run("create", "-f", tmp_path / "new.json")

        def retiring():
            slices = json.loads(run("get", "endpointslices", "--output=json"))["items"]
            return [e for s in slices for e in s["endpoints"] or [] if e["conditions"]["terminating"]]

        run("apply", "-k", DEPLOY / "kubernetes/base")
        run("scale", "statefulset/attnd", "--replicas=2")
        poll(lambda: "attnd-1" in run("get", "pods"))
        create("Node", "node")
        create("Binding", "attnd-1", target={"name": "node"})
        status = {
            "phase": "Running",
            "podIP": "192.0.2.9",
            "conditions": [{"type": "Ready", "status": "False"}],
        }
        run("patch", "pod/attnd-1", "--subresource=status", "--patch", json.dumps({"status": status}))

        run("scale", "statefulset/attnd", "--replicas=1")
        (endpoint,) = poll(retiring)
        assert (endpoint["hostname"], endpoint["conditions"]["ready"]) == ("attnd-1", True)
        assert (
            json.loads(run("get", "pod/attnd-1", "--output=json"))["metadata"]["deletionGracePeriodSeconds"]
            == 420
        )


@pytest.mark.slow
def test_real_controllers_hold_a_rollout_until_the_new_pod_is_ready(tmp_path):
    """The test plays the kubelet, which reports a pod as not ready until `successThreshold` is met."""
    flags = "--controllers=statefulset", "--leader-elect=false", "--secure-port=0"
    with (
        api_server(tmp_path) as kubectl,
        Daemon(tool("kube-controller-manager"), f"--kubeconfig={tmp_path}/kubeconfig", *flags),
    ):

        def run(*arguments):
            return output(*kubectl, "--namespace=attnd", *arguments)

        def uids():
            pods = json.loads(run("get", "pods", "--output=json"))["items"]
            return {found["metadata"]["name"]: found["metadata"]["uid"] for found in pods}

        def report(name, ready):
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ready)}]}
            run("patch", f"pod/{name}", "--subresource=status", "--patch", json.dumps({"status": status}))

        run("apply", "-k", DEPLOY / "kubernetes/base")
        run("scale", "statefulset/attnd", "--replicas=2")
        old = poll(lambda: len(found := uids()) == 2 and found)
        for name in old:
            report(name, True)

        run("rollout", "restart", "statefulset/attnd")
        poll(lambda: uids().get("attnd-1") not in (None, old["attnd-1"]))
        report("attnd-1", False)
        time.sleep(5)  # the controller acts within a second
        assert uids()["attnd-0"] == old["attnd-0"]
        report("attnd-1", True)
        poll(lambda: uids().get("attnd-0") != old["attnd-0"])


@pytest.mark.slow
def test_the_released_deployment_upgrades_one_pod_at_a_time(tmp_path):
    """The test plays the kubelet. `released.yaml` is the StatefulSet and its namespace as first released."""
    flags = "--controllers=statefulset,garbagecollector", "--leader-elect=false", "--secure-port=0"
    with (
        api_server(tmp_path) as kubectl,
        Daemon(tool("kube-controller-manager"), f"--kubeconfig={tmp_path}/kubeconfig", *flags),
    ):

        def run(*arguments):
            return output(*kubectl, "--namespace=attnd", *arguments)

        def listed(kind):
            return {
                found["metadata"]["name"]: found for found in json.loads(run("get", kind, "-ojson"))["items"]
            }

        def start_pods():
            """Returns the names of those that it started."""
            starting = [
                name for name, found in listed("pods").items() if found["status"]["phase"] != "Running"
            ]
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            for name in starting:
                run("patch", f"pod/{name}", "--subresource=status", "--patch", json.dumps({"status": status}))
            return starting

        run("apply", "-f", Path(__file__).with_name("released.yaml"))
        run("scale", "statefulset/attnd", "--replicas=3")
        poll(lambda: len(listed("pods")) == 3)
        names, kernels = (
            start_pods(),
            {name: found["metadata"]["uid"] for name, found in listed("pvc").items()},
        )
        base = DEPLOY / "kubernetes/base"
        assert "Forbidden: updates to statefulset spec" in attempt(*kubectl, "apply", "-k", base).stderr

        (tmp_path / "kubectl").write_text(f'#!/bin/sh\nexec {" ".join(map(str, kubectl))} "$@"\n')
        (tmp_path / "kubectl").chmod(0o755)
        command, started = [DEPLOY / "kubernetes/replace-statefulset.sh", base], []
        with subprocess.Popen(command, env={"PATH": f"{tmp_path}:{PATH}"}) as script:

            def has_ended():
                assert len(listed("pods")) >= 2
                started.extend([batch] if (batch := start_pods()) else [])
                return script.poll() is not None

            try:
                poll(has_ended)
            finally:
                script.kill()
        assert (script.returncode, started) == (0, [[name] for name in names])
        for name, found in listed("pods").items():
            assert {"name": "state", "persistentVolumeClaim": {"claimName": f"state-{name}"}} in found[
                "spec"
            ]["volumes"]

        run("apply", "-k", base)
        assert listed("statefulsets")["attnd"]["spec"]["replicas"] == 3
        run("delete", "statefulset/attnd", "--cascade=foreground")
        claims = {name: found["metadata"] for name, found in listed("pvc").items()}
        assert len(claims) == 6 and not any("deletionTimestamp" in claim for claim in claims.values())
        assert {name: claims[name]["uid"] for name in kernels} == kernels
