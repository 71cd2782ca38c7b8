import http.server
import json
import re
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.hosts.virtual_environment import InstalledStack, VirtualEnvironment
from support.install_checks import train_kill_and_resume
from support.private_stack import BIN, DAEMONS, REPOSITORY

pytestmark = pytest.mark.full

# glibc, and GCC's runtimes.
BASE = {"ld-linux-x86-64", "libc", "libm", "libpthread", "libresolv", "libgcc_s", "libstdc++"}


@pytest.fixture
def installed(wheel_venv, tmp_path):
    with InstalledStack(tmp_path, wheel_venv.bin) as stack:
        yield stack


def names_outside(prefix, libraries):
    outside = (path for path in map(Path, libraries) if not path.is_relative_to(prefix))
    return {path.name.partition(".so")[0] for path in outside}


def loaded_by(pid):
    return set(
        re.findall(r" (/.*\.so[.\d]*)$", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE)
    )


def test_the_packages_have_the_names_that_the_dockerfile_copies(dist):
    dockerfile = (REPOSITORY / "deploy/kubernetes/Dockerfile").read_text()
    copied = re.findall(r"^COPY dist/(\S+)", dockerfile, re.MULTILINE)
    # The image has Debian's Python, which need not be the one that runs this test.
    python = f"cp3{sys.version_info.minor}"
    assert {file.name for file in dist.iterdir()} == {n.replace("cp311", python) for n in copied}


def test_a_compiled_job_resumes_after_a_kill_and_builds_nothing(installed, wheel_venv):
    second = train_kill_and_resume(installed.run, wheel_venv, "--compile")
    assert second["graphs"]["hits"] > 0
    assert second["graphs"]["misses"] == 0
    assert second["kernels"].pop("hits") > 0
    assert set(second["kernels"].values()) == {0}, second
    assert installed.programs_running() == {wheel_venv.bin / f"stoker-{name}" for name in DAEMONS}
    pool = installed.metrics("compile")
    assert pool["stoker_compile_sandboxed"] == 1
    assert pool["stoker_compile_builds_total"] >= 2


def test_every_program_is_there_and_links_only_to_the_base_system(wheel_venv):
    programs = list(wheel_venv.bin.glob("stoker*"))
    assert {file.name for file in programs} == {file.name for file in BIN.glob("stoker*")}
    (module,) = wheel_venv.packages.glob("stoker/*.so")
    listing = subprocess.check_output(["ldd", *programs, module], text=True)
    assert "not found" not in listing
    libraries = re.findall(r" => (.*) \(0x", listing)
    assert {"libc"} <= names_outside(wheel_venv.prefix, libraries) <= BASE


def test_it_has_the_runtime_of_models_and_leaves_libtorch_to_the_user(wheel_venv):
    folder = wheel_venv.prefix / "libexec/stoker"
    listing = subprocess.check_output(["ldd", folder / "torch-runtime.so"], text=True)
    assert set(re.findall(r"(\S+) => not found", listing)) == {"libtorch_cpu.so", "libc10.so"}
    assert names_outside(wheel_venv.prefix, re.findall(r" => (.*) \(0x", listing)) <= BASE
    assert not [*folder.glob("libtorch*"), *folder.glob("libc10*")]


def test_running_daemons_and_executors_load_nothing_else(installed, wheel_venv):
    installed.cli("up")
    with subprocess.Popen(
        [wheel_venv.python, "-c", "import stoker; cpu = stoker.device('cpu'); print(); input()"],
        env=installed.env | {"PYTHONUNBUFFERED": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as client:
        assert client.stdout.readline()
        threads = Path(f"/proc/{installed.pid('agent')}/task")
        executors = [pid for file in threads.glob("*/children") for pid in file.read_text().split()]
        assert executors
        for pid in [*map(installed.pid, DAEMONS), *executors]:
            # An executor loads OpenMP, where there is one, for the kernels that g++ builds.
            assert (
                {"libc"} <= names_outside(wheel_venv.prefix, loaded_by(pid)) <= {*BASE, "libgomp"}
            )
        client.communicate(b"\n")


def test_its_libraries_do_not_stand_in_for_another_packages(installed, wheel_venv):
    script = "import ctypes, stoker._native, os; ctypes.CDLL('libzstd.so.1'); os.system("
    script += "f'cat /proc/{os.getpid()}/maps')"
    maps = installed.run(wheel_venv.python, "-c", script).stdout
    copies = set(re.findall(r" (/.*/libzstd.*)", maps))
    assert sorted(Path(path).is_relative_to(wheel_venv.prefix) for path in copies) == [False, True]

    libraries = list(wheel_venv.prefix.glob("libexec/stoker/lib*.so*"))
    names = subprocess.check_output(["readelf", "--dynamic", *libraries], text=True)
    sonames = re.findall(r"soname: \[(.*)\]", names)
    assert sonames == [library.name for library in libraries]
    assert all(re.search(r"-[0-9a-f]{8}\.so", name) for name in sonames)


def test_it_carries_the_licenses_of_its_libraries(wheel_venv):
    (folder,) = wheel_venv.packages.glob("stoker-*.dist-info/licenses")
    for library in ("libzmq", "librocksdb", "libcurl", "libssl", "libzip"):
        assert any("Copyright" in file.read_text() for file in folder.glob(f"{library}*")), library


def test_the_sandbox_can_run_its_nvrtc_program(installed, tmp_path):
    (tmp_path / "k.cu").write_text('extern "C" __global__ void zero(int* x) { *x = 0; }')
    built = installed.cli("build", "k.cu", "--target", "compute_80", "-o", "k.ptx", "--json")
    assert json.loads(built.stdout)["origin"] == "pool", built.stdout
    assert installed.metrics("compile")["stoker_compile_sandboxed"] == 1
    assert ".entry zero" in (tmp_path / "k.ptx").read_text()


def test_it_builds_a_shader_and_runs_it_on_vulkan(installed, wheel_venv):
    example = REPOSITORY / "examples/kernels/vulkan/operators.py"
    assert installed.run(wheel_venv.python, example).stdout.count("of PyTorch") == 4
    assert installed.metrics("compile")["stoker_compile_builds_total"] == 4


def test_stoker_run_reaches_a_script_that_imports_only_triton(installed, wheel_venv):
    script = "import sys; print('stoker._patches.triton_stages' in sys.modules)"
    assert installed.run(wheel_venv.python, "-c", script).stdout == "False\n"
    assert installed.cli("run", "--", wheel_venv.python, "-c", script).stdout == "True\n"


class Refusal(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    do_HEAD = do_GET


@pytest.fixture
def https_store(tmp_path):
    """The address of a server that refuses every request, and its certificate."""
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=store"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with http.server.HTTPServer(("127.0.0.1", 0), Refusal) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"https://127.0.0.1:{server.server_port}", certificate
        server.shutdown()


def test_https_trusts_the_hosts_certificates_and_no_others(installed, https_store):
    address, certificate = https_store
    account = {"AWS_ENDPOINT_URL": address, "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}

    def answer(*wrapper):
        command = [*wrapper, "stoker", "checkpoint", "ls", "s3://bucket/run"]
        return installed.run(*command, env=account, check=False).stderr

    assert "certificate" in answer()
    trusting = ["--ro-bind", certificate, "/etc/ssl/certs/ca-certificates.crt"]
    assert "answered 403" in answer("bwrap", "--dev-bind", "/", "/", *trusting)
    assert "answered 403" in answer("env", f"AWS_CA_BUNDLE={certificate}")


def test_it_works_from_a_target_folder(wheel, tmp_path):
    venv, target = VirtualEnvironment(tmp_path / "venv"), tmp_path / "my tärget"
    venv.pip("install", "--no-index", "--no-deps", "--target", target, wheel)
    script = "import stoker; assert stoker.device('cpu').zeros(3).nbytes == 12"
    with InstalledStack(tmp_path, target / "bin") as stack:
        stack.run(venv.python, "-c", script, env={"PYTHONPATH": str(target), "PATH": "/usr/bin"})
        assert Path(f"/proc/{stack.pid('agent')}/exe").readlink().parent == target / "bin"


def test_uninstalling_leaves_no_file(wheel, tmp_path):
    venv = VirtualEnvironment(tmp_path / "venv")

    def files():
        return set(subprocess.check_output(["find", venv.prefix, "-type", "f"]).splitlines())

    before = files()
    venv.pip("install", "--no-index", wheel)
    assert files() > before
    venv.pip("uninstall", "--yes", "stoker")
    assert files() == before
