"""deploy/kubernetes, as far as it can be checked with no cluster and no container engine."""

import re

import kubernetes_validate
import pytest
import tomllib
import yaml
from support.private_stack import BIN, DAEMONS, REPOSITORY

FOLDER = REPOSITORY / "deploy/kubernetes"
MANIFESTS = sorted(FOLDER.glob("*.yaml"))
VERSIONS = ["1.31", "1.36"]
CONFIG_MAPS = ["stoker-node", "stoker-cluster"]
DAEMON_CONTAINERS = [("DaemonSet", daemon) for daemon in DAEMONS] + [("StatefulSet", "cache")]


def resources(kind=None):
    found = [item for file in MANIFESTS for item in yaml.safe_load_all(file.read_text())]
    return [item for item in found if kind in (None, item["kind"])]


def named(items, name):
    (item,) = [item for item in items if item.get("metadata", item)["name"] == name]
    return item


def pod_of(kind):
    (workload,) = resources(kind)
    return workload["spec"]["template"]["spec"]


def config_text(name):
    return named(resources("ConfigMap"), name)["data"]["stoker.toml"]


def config_text_of(pod):
    return config_text(
        named(pod["volumes"], "home")["projected"]["sources"][0]["configMap"]["name"]
    )


def environment_of(container):
    """As the kubelet makes it, with a key for whatever comes from a Secret."""
    values = {}
    for variable in container["env"]:
        value = variable.get("value", "5a" * 32)
        values[variable["name"]] = re.sub(r"\$\((\w+)\)", lambda name: values[name[1]], value)
    return values


def mounted_at(pod, container, path):
    (mount,) = [mount for mount in container["volumeMounts"] if mount["mountPath"] == path]
    return named(pod["volumes"], mount["name"])


def runs_as(pod, container, setting):
    return (pod["securityContext"] | container["securityContext"])[setting]


@pytest.mark.parametrize("version", VERSIONS)
def test_every_resource_fits_the_strict_schema(version):
    assert {"DaemonSet", "StatefulSet", "Job"} <= {item["kind"] for item in resources()}
    for item in resources():
        assert kubernetes_validate.validate(item, version, strict=True) == version


@pytest.mark.parametrize("kind", ["DaemonSet", "StatefulSet", "Job"])
@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [({"volumeMount": []}, "'volumeMount' was unexpected"), ({"args": "-v"}, "is not of type")],
    ids=["unknown field", "wrong type"],
)
def test_the_schema_check_finds_a_mistake_in_a_container(kind, mistake, complaint):
    (workload,) = resources(kind)
    workload["spec"]["template"]["spec"]["containers"][0].update(mistake)
    with pytest.raises(kubernetes_validate.ValidationError) as raised:
        kubernetes_validate.validate(workload, VERSIONS[-1], strict=True)
    assert complaint in raised.value.message


def test_every_config_map_is_toml_with_sections_for_daemons():
    assert {item["metadata"]["name"] for item in resources("ConfigMap")} == set(CONFIG_MAPS)
    for name in CONFIG_MAPS:
        assert {"cache"} <= set(tomllib.loads(config_text(name))) <= set(DAEMONS)


@pytest.mark.parametrize("daemon", DAEMONS)
@pytest.mark.parametrize("name", CONFIG_MAPS)
def test_every_daemon_accepts_every_config_map(stack, name, daemon):
    stack.configure(config_text(name))
    result = stack.run(BIN / f"stoker-{daemon}", "--check-config", check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("kind", "daemon"), DAEMON_CONTAINERS)
def test_a_daemon_takes_its_containers_variables_and_serves_its_probes(stack, kind, daemon):
    pod = pod_of(kind)
    container = named(pod["containers"], daemon)
    stack.configure(config_text_of(pod))
    env = environment_of(container)
    assert "projected" in mounted_at(pod, container, env.pop("STOKER_HOME"))
    printed = stack.run(BIN / container["command"][0], "--print-config", env=env).stdout
    config = tomllib.loads(printed)[daemon]
    prefix = f"STOKER_{daemon.upper()}_"
    for name in (name for name in env if name.startswith("STOKER_")):
        assert config.get(name.removeprefix(prefix).lower()) == env[name]
    probes = [value for key, value in container.items() if key.endswith("Probe")]
    ports = {named(container["ports"], p["httpGet"]["port"])["containerPort"] for p in probes}
    assert [f"0.0.0.0:{port}" for port in ports] == [config["metrics_address"]]


def test_a_nodes_upstream_leads_to_where_the_cluster_cache_listens():
    upstream = environment_of(named(pod_of("DaemonSet")["containers"], "cache"))
    host, port = upstream["STOKER_CACHE_UPSTREAM"].split("@")[1].split(":")
    service = named(resources("Service"), host)["spec"]
    (cluster,) = resources("StatefulSet")
    assert service["selector"] == cluster["spec"]["template"]["metadata"]["labels"]
    (target,) = [item["targetPort"] for item in service["ports"] if item["port"] == int(port)]
    pod = pod_of("StatefulSet")
    listening = named(pod["containers"][0]["ports"], target)["containerPort"]
    assert tomllib.loads(config_text_of(pod))["cache"]["listen"] == f"0.0.0.0:{listening}"


def test_the_trainer_shares_the_stagers_user_sockets_and_checkpoint_path():
    job, node = pod_of("Job"), pod_of("DaemonSet")
    trainer, stager = job["containers"][0], named(node["containers"], "stager")
    assert "STOKER_HOME" not in environment_of(trainer)
    for setting in ("runAsUser", "runAsGroup"):
        assert runs_as(job, trainer, setting) == runs_as(node, stager, setting)
    for path in ("/run/stoker", "/checkpoints"):
        assert mounted_at(job, trainer, path) == mounted_at(node, stager, path)


def test_the_nodes_cache_can_read_the_record_of_the_job():
    job, node = pod_of("Job"), pod_of("DaemonSet")
    records = mounted_at(job, job["containers"][0], "/var/lib/stoker/jobs")
    data = mounted_at(node, named(node["containers"], "cache"), "/var/lib/stoker")
    assert records["hostPath"]["path"] == data["hostPath"]["path"] + "/jobs"


def test_the_images_are_of_this_version():
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    text = "".join(file.read_text() for file in [FOLDER / "Dockerfile", *MANIFESTS])
    assert set(re.findall(r"stoker(?:[-_]|-\w+:)(\d+\.\d+\.\d+)", text)) == {version}
