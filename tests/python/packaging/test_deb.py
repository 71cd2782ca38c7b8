"""Real dpkg, on a scratch root. tests/python/deploy/systemd runs the units themselves."""

import functools
import json
import re
import subprocess

import pytest
from support.hosts.scratch_root import ScratchRoot
from support.install_checks import build_and_run_the_cxx_example, train_kill_and_resume
from support.private_stack import BIN, eventually

pytestmark = pytest.mark.full

CONFIG = "/etc/stoker/stoker.toml"
UNITS = ["stoker-cache", "stoker-compile", "stoker-stager@", "stoker-agent"]


@pytest.fixture
def host(deb, wheel_venv, tmp_path):
    with ScratchRoot(tmp_path, lent=[deb.parent, wheel_venv.prefix]) as host:
        assert not host.path("/usr/bin/stoker").exists(), "Stoker is installed on this machine"
        host.run("dpkg", "--install", deb)
        host.run("useradd", "--create-home", "--groups=stoker", "alice")
        yield host


def start_as_systemd_would(host, unit, instance):
    text = host.path(f"/usr/lib/systemd/system/{unit}.service").read_text().replace("%i", instance)
    keys = dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))
    user = keys["User"]
    for kind, parent in (("RuntimeDirectory", "/run"), ("StateDirectory", "/var/lib")):
        if kind in keys:
            owner = ["-o", user, "-g", keys.get("Group", user), "-m", keys[f"{kind}Mode"]]
            host.run("install", "-d", *owner, f"{parent}/{keys[kind]}")
    umask = ["sh", "-c", f'umask {keys["UMask"]}; exec "$@"', "-"]
    variables = re.findall(r"^Environment=(.*)", text, re.MULTILINE)
    host.start(*umask, "env", *variables, keys["ExecStart"], user=user)


def test_it_depends_on_libraries_and_on_no_dev_package(deb):
    depends = subprocess.check_output(["dpkg-deb", "--field", deb, "Depends"], text=True)
    for needed in ("libzmq", "librocksdb", "libcurl", "libzip", "ca-certificates", "bubblewrap"):
        assert needed in depends
    assert not re.search("-dev|torch|vulkan", depends)


def test_its_files_are_roots_and_only_root_may_write_them(deb):
    listing = subprocess.check_output(["dpkg-deb", "--contents", deb], text=True)
    rows = [line.split() for line in listing.splitlines()]
    assert {row[1] for row in rows} == {"root/root"}
    assert {row[0] for row in rows} == {"drwxr-xr-x", "-rwxr-xr-x", "-rw-r--r--", "lrwxrwxrwx"}
    assert {row[5].split("/")[1] for row in rows} == {"etc", "usr"}
    programs = {row[5].removeprefix("./usr/bin/") for row in rows if "./usr/bin/s" in row[5]}
    assert programs == {file.name for file in BIN.glob("stoker*")}
    plugins = re.findall(r"\./usr/libexec/stoker/(\S+\.so)$", listing, re.MULTILINE)
    assert sorted(plugins) == ["backends/vulkan.so", "onnx-runtime.so", "torch-runtime.so"]


def test_the_wheels_client_resumes_after_a_kill_on_the_systems_daemons(host, wheel_venv):
    for unit in UNITS:
        start_as_systemd_would(host, unit, "alice")
    run = functools.partial(host.run, "env", f"PATH={wheel_venv.bin}:/usr/bin", user="alice")
    eventually(lambda: run("stoker", "status", check=False).returncode == 0)

    train_kill_and_resume(run, wheel_venv)
    for name, row in json.loads(run("stoker", "status", "--json").stdout)["daemons"].items():
        program = host.run("readlink", f"/proc/{row['pid']}/exe").stdout
        assert program == f"/usr/bin/stoker-{name}\n"


def test_the_cxx_example_finds_it_with_no_hint(host):
    # CMake then reaches the package through /lib, which is a link.
    path = "PATH=/bin:/usr/bin"
    build_and_run_the_cxx_example(functools.partial(host.run, "env", path, user="alice"))


def test_an_edited_config_lasts_until_a_purge_and_data_outlasts_that(host, deb):
    files = host.run("dpkg", "--listfiles", "stoker").stdout.splitlines()
    files = [file for file in files if not host.path(file).is_dir()]
    assert host.run("stat", "--format=%a %G", "/etc/stoker").stdout == "2755 stoker\n"
    host.run("stoker", "keys", "show", "--system")
    host.run("install", "-D", "/dev/null", "/var/lib/stoker/cache/data")
    edited = host.path(CONFIG).read_text() + "# Mine.\n"
    host.path(CONFIG).write_text(edited)

    host.run("dpkg", "--install", deb)
    assert host.path(CONFIG).read_text() == edited
    host.run("dpkg", "--remove", "stoker")
    assert [file for file in files if host.path(file).exists()] == [CONFIG]
    assert host.path(CONFIG).read_text() == edited

    host.run("dpkg", "--install", deb)
    host.run("systemctl", "enable", "stoker.target", "stoker-stager@alice")
    find_links = ["find", "/etc/systemd/system", "-type", "l", "-name", "stoker*"]
    assert len(host.run(*find_links).stdout.splitlines()) == 2
    host.run("dpkg", "--purge", "stoker")
    assert not host.run(*find_links).stdout
    assert not host.path(CONFIG).exists()
    assert host.path("/etc/stoker/identity").exists()
    assert host.path("/var/lib/stoker/cache/data").exists()
