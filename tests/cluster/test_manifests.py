"""The manifests in k8s/: a strict dry run on a real API server, and what a dry run cannot see."""

import json
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import typer
import yaml

from omtseg.cli import app
from omtseg.cluster import connection
from omtseg.config import layers
from omtseg.models.assembly import check_settings
from omtseg.runs.study import with_shared_batches
from tests.real_data import REFERENCE

ROOT = Path(__file__).parents[2]
SCHEMAS = REFERENCE / "kuberay"
JOBS = ("train", "tune", "predict")
WORKLOADS = ("cluster", *JOBS)
DOCKERFILE = (ROOT / "k8s" / "Dockerfile").read_text()


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


@cache
def rendered(folder):
    """`folder` is in k8s/, or else an absolute path."""
    command = [program("kubectl"), "kustomize", ROOT / "k8s" / folder]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def documents(folder):
    return list(yaml.safe_load_all(rendered(folder)))


def workload(folder):
    """The one object that applying the folder makes."""
    (document,) = documents(folder)
    return document


def setup_object(kind):
    (document,) = (document for document in documents("setup") if document["kind"] == kind)
    return document


def ray_pods():
    spec = workload("cluster")["spec"]
    groups = {"head": spec["headGroupSpec"]} | {group["groupName"]: group for group in spec["workerGroupSpecs"]}
    return {name: group["template"]["spec"] for name, group in groups.items()}


def all_pods():
    return ray_pods() | {job: workload(job)["spec"]["submitterPodTemplate"]["spec"] for job in JOBS}


def options(folder):
    """What the job's entrypoint gives its command."""
    entrypoint = workload(folder)["spec"]["entrypoint"]
    assert "\n" not in entrypoint.strip()  # the submitter pastes it into a shell command
    executable, verb, *words = shlex.split(entrypoint)
    assert executable == "omtseg"
    return {"verb": verb, **typer.main.get_command(app).commands[verb].make_context(verb, words).params}


def trained_settings(folder):
    given = options(folder)
    settings = layers.apply(layers.preset(given["preset"]), layers.parse_overrides(given["overrides"]))
    return with_shared_batches(settings, settings.train.workers)


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    """Strict server-side dry runs, on a loopback API server that has KubeRay's schemas and k8s/setup."""
    etcd, apiserver, kubectl, openssl = map(program, ("etcd", "kube-apiserver", "kubectl", "openssl"))
    if not SCHEMAS.is_dir():
        pytest.skip("KubeRay's schemas are absent: set OMTSEG_REFERENCE")
    folder = tmp_path_factory.mktemp("kubernetes")
    client_port, peer_port, api_port = free_ports(3)
    store, server, token = f"http://127.0.0.1:{client_port}", f"https://127.0.0.1:{api_port}", secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    (folder / "kubeconfig").touch()
    subprocess.run([openssl, "genrsa", "-out", "account.key", "2048"], cwd=folder, capture_output=True, check=True)
    commands = [
        [
            etcd,
            "--data-dir=etcd",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
        ],
        [
            apiserver,
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={api_port}",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certificates",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=account.key",
            "--service-account-signing-key-file=account.key",
            f"--service-account-issuer={server}",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--disable-admission-plugins=ServiceAccount",
        ],
    ]
    # Its own kubeconfig, so that no test can reach the developer's cluster.
    connection = ["--kubeconfig=kubeconfig", "--cache-dir=cache", f"--server={server}", f"--token={token}"]

    def run(*arguments, text=None):
        command = [kubectl, *connection, "--certificate-authority=certificates/apiserver.crt", *arguments]
        return subprocess.run(command, input=text, cwd=folder, capture_output=True, text=True, check=False, timeout=180)

    def until_done(*arguments):
        deadline = time.monotonic() + 180
        while (result := run(*arguments)).returncode:
            assert time.monotonic() < deadline, result.stderr + (folder / "servers.log").read_text()[-3000:]
            time.sleep(1)

    with ExitStack() as stack:
        log = stack.enter_context((folder / "servers.log").open("w"))
        for command in commands:
            stack.callback(stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)).kill)
        until_done("get", "--raw=/readyz")
        until_done("apply", "--server-side", "-f", SCHEMAS.resolve())
        until_done("wait", "--for=condition=Established", "crd", "--all")
        until_done("apply", "--server-side", "--validate=strict", "-k", ROOT / "k8s" / "setup")
        yield lambda text: run("apply", "--server-side", "--dry-run=server", "--validate=strict", "-f", "-", text=text)


def as_pod(name, spec):
    metadata = {"name": name, "namespace": "omtseg"}
    return json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


@pytest.mark.parametrize("folder", ["setup", "existing", *WORKLOADS])
def test_the_api_server_accepts(dry_run, folder):
    result = dry_run(rendered(folder))
    assert (result.returncode, result.stderr) == (0, "")


def test_the_api_server_refuses_a_misspelt_field(dry_run):
    result = dry_run(rendered("train").replace("maxReplicas", "maxReplica"))
    assert result.returncode
    assert "maxReplica" in result.stderr


def test_the_namespace_admits_every_pod(dry_run):
    # KubeRay's schemas pass templates that are no valid pod, so each is tried as the pod that it would become.
    pods = all_pods()
    security = workload("cluster")["spec"]["autoscalerOptions"]["securityContext"]
    head = pods["head"]["containers"]
    head.append({"name": "autoscaler", "image": head[0]["image"], "securityContext": security})
    for name, spec in pods.items():
        result = dry_run(as_pod(name, spec))
        assert (result.returncode, result.stderr) == (0, ""), name


def test_the_namespace_refuses_root(dry_run):
    spec = ray_pods()["cpu"]
    spec["securityContext"]["runAsUser"] = 0
    assert "violates PodSecurity" in dry_run(as_pod("root", spec)).stderr


def test_token_authentication_is_on_for_the_images_ray():
    spec = workload("cluster")["spec"]
    (pinned,) = re.findall(r"^ray(?:\[.*\])?==([\d.]+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["rayVersion"] == pinned
    assert tuple(map(int, pinned.split("."))) >= (2, 52)


def test_nothing_is_exposed():
    head = workload("cluster")["spec"]["headGroupSpec"]
    assert head["serviceType"] == "ClusterIP"
    assert not head.keys() & {"enableIngress", "headService"}
    for folder in WORKLOADS:
        assert not re.search("hostNetwork|hostPort|nodePort", rendered(folder))
    assert sorted(document["kind"] for document in documents("setup")) == [
        "Namespace",
        "NetworkPolicy",
        "ServiceAccount",
    ]
    policy = setup_object("NetworkPolicy")["spec"]
    neighbours, operator = policy["ingress"]
    assert (policy["podSelector"], neighbours) == ({}, {"from": [{"podSelector": {}}]})
    assert [rule["port"] for rule in operator["ports"]] == [8265]
    assert all(source["namespaceSelector"]["matchLabels"] for source in operator["from"])


def test_credentials_come_from_a_secret_or_the_service_account():
    for name, pod in ray_pods().items():
        assert pod["serviceAccountName"] == setup_object("ServiceAccount")["metadata"]["name"]
        assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "omtseg-s3", "optional": True}}]
        assert pod.get("automountServiceAccountToken", True) == (name == "head")
    for text in (DOCKERFILE, *map(rendered, WORKLOADS)):
        assert not re.search("ACCESS_KEY|SESSION_TOKEN|RAY_AUTH", text)


def test_the_autoscaler_can_work():
    spec = workload("cluster")["spec"]
    assert spec["enableInTreeAutoscaling"]
    assert spec["headGroupSpec"]["rayStartParams"]["num-cpus"] == "0"
    groups = {group["groupName"]: group for group in spec["workerGroupSpecs"]}
    for group in groups.values():
        assert group["minReplicas"] <= group["replicas"] < group["maxReplicas"]
    assert groups["gpu"]["minReplicas"] == 0
    pods = ray_pods()
    assert pods["gpu"]["tolerations"][0]["key"] == "nvidia.com/gpu"
    for name, pod in pods.items():
        resources = pod["containers"][0]["resources"]
        assert pod["restartPolicy"] == "Never"
        # A default EKS node offers under 18 GiB, of which the image takes about half, and may hold several pods.
        assert int(resources["requests"].pop("ephemeral-storage").removesuffix("Gi")) <= 2
        assert resources["requests"] == resources["limits"]  # Ray sizes itself by the limits
        assert ("nvidia.com/gpu" in resources["limits"]) == (name == "gpu")


def test_the_pods_are_told_the_limits_that_they_cannot_see(monkeypatch):
    containers = {name: pod["containers"][0] for name, pod in ray_pods().items()}
    told = {item["name"]: item["value"] for item in containers["head"]["env"]}
    expected = []
    for group in workload("cluster")["spec"]["workerGroupSpecs"]:
        limits = containers[group["groupName"]]["resources"]["limits"]
        expected.append((group["maxReplicas"], int(limits["cpu"]), int(limits.get("nvidia.com/gpu", 0))))
    monkeypatch.setenv(connection.NODE_GROUPS, told[connection.NODE_GROUPS])
    assert connection.declared_groups() == expected


def test_every_pod_runs_the_one_image_as_its_user():
    (user,) = re.findall(r"^USER (\S+)", DOCKERFILE, re.MULTILINE)
    pods = all_pods().values()
    assert {"{runAsUser}:{runAsGroup}".format(**pod["securityContext"]) for pod in pods} == {user}
    (image,) = {container["image"] for pod in pods for container in pod["containers"]}
    assert re.fullmatch(r".+/omtseg:\d[\w.]*", image)


@pytest.mark.parametrize("job", JOBS)
def test_a_job_retries_on_its_own_cluster_and_frees_it(job):
    document = workload(job)
    assert document["metadata"] == {"name": f"omtseg-{job}", "namespace": "omtseg"}
    spec = document["spec"]
    assert spec["rayClusterSpec"] == workload("cluster")["spec"]
    assert spec["shutdownAfterJobFinishes"]
    assert spec["backoffLimit"] > 0


@pytest.mark.parametrize("job", JOBS)
def test_an_entrypoint_is_a_valid_command_that_its_cluster_can_serve(job):
    given = options(job)
    assert given["verb"] == job
    assert all(given[path].startswith("s3://") for path in given.keys() & {"model", "data", "run", "out"})
    assert given["allow_failures"] and given.get("skip_bad", True)  # or one bad scan would restart the job
    if job == "predict":
        assert given["device"] == "cuda"
        return
    settings = trained_settings(job)
    check_settings(settings)
    assert settings.train.device == "cuda"
    # One pod holds the whole training.
    assert (
        settings.train.workers == int(ray_pods()["gpu"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]) > 1
    )


def test_the_sweep_tunes_the_batch_and_rate_that_training_uses():
    assert trained_settings("tune") == trained_settings("train")


@pytest.mark.parametrize("job", JOBS)
def test_the_manual_shows_each_jobs_command(job):
    words = [word for word in workload(job)["spec"]["entrypoint"].split() if not word.startswith("s3://")]
    (shown,) = re.findall(rf"^\| `k8s/{job}` \| `(.+?)`", (ROOT / "docs/kubernetes.md").read_text(), re.MULTILINE)
    assert [word for word in shown.split() if not word.isupper()] == words


def test_a_job_for_an_existing_cluster_starts_and_stops_none():
    # KubeRay refuses retries with a selector.
    assert workload("existing")["spec"].keys() == {"clusterSelector", "entrypoint"}
    assert options("existing") == options("train")


@pytest.fixture(scope="module")
def on_a_volume(tmp_path_factory):
    """The training job after the edit that the manual asks for."""
    copy = shutil.copytree(ROOT / "k8s", tmp_path_factory.mktemp("volume") / "k8s")
    file = copy / "cluster" / "kustomization.yaml"
    file.write_text(file.read_text().replace("# components:", "components:"))
    return copy / "train"


def pods_of(job):
    spec = workload(job)["spec"]["rayClusterSpec"]
    return [group["template"]["spec"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]


def test_a_shared_volume_is_at_one_path_in_every_pod_and_keeps_its_owners(on_a_volume):
    for pod, before in zip(pods_of(on_a_volume), pods_of("train"), strict=True):
        assert pod.pop("volumes") == [{"name": "data", "persistentVolumeClaim": {"claimName": "omtseg-data"}}]
        assert pod["containers"][0].pop("volumeMounts") == [{"name": "data", "mountPath": "/data"}]
        del before["securityContext"]["fsGroup"]
        assert pod == before


def test_the_api_server_accepts_a_shared_volume(dry_run, on_a_volume):
    for text in (rendered(on_a_volume), *(as_pod("with-volume", pod) for pod in pods_of(on_a_volume))):
        result = dry_run(text)
        assert (result.returncode, result.stderr) == (0, "")


def test_the_build_context_is_exactly_what_the_image_copies():
    copied = {source for line in re.findall(r"^COPY (.+)", DOCKERFILE, re.MULTILINE) for source in line.split()[:-1]}
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied
    assert [source for source in copied if not (ROOT / source).exists()] == []
