"""Credentials that a cloud hands out are fetched by real botocore, from mocks on loopback."""

import datetime
import hashlib
import json
import shlex
import sys

import pytest
from support.checkpoint.numbered_steps import restored, save_steps, script, state_of
from support.private_stack import BIN, eventually
from support.stores.mock_cloud import MockCloud
from support.stores.mock_store import MockStore, use_endpoint

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:.*lock")

RUN = "s3://bucket/run"
LS = "checkpoint", "ls", RUN
ROLE = "arn:aws:iam::123456789012:role/trainer"
# It finds the mock by a variable of the job's, which is not one of Amazon's.
HELPER = "import os, urllib.request as r; print(r.urlopen(os.environ['KEYS_AT']).read().decode())"
PROCESS = f"credential_process = {shlex.join([sys.executable, '-I', '-S', '-c', HELPER])}"


@pytest.fixture
def store(stack, tmp_path, monkeypatch):
    with MockStore() as store:
        use_endpoint(monkeypatch, tmp_path, store.endpoint)
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("HOME", str(tmp_path))
        stack.configure('[stager]\nstop_timeout = "1s"\n')
        yield store
        store.fault = lambda _: None
        stack.cli("down")


@pytest.fixture
def cloud(store, stack, monkeypatch):
    """The stager starts first, so all that it knows of the cloud comes from the job."""
    stack.cli("up")
    with MockCloud() as cloud:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", cloud.endpoint)
        monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", cloud.endpoint)
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", cloud.endpoint)
        monkeypatch.setenv("KEYS_AT", cloud.endpoint)
        yield cloud


def set_profile(folder, *lines):
    (folder / "aws config").write_text("\n".join(["[default]", "region = us-east-1", *lines, ""]))


def use_aws_command(folder, monkeypatch, token):
    """Hides botocore, and puts a script in the place of the AWS command line."""
    (folder / "draft").write_text(
        '#!/bin/sh\n[ "$*" = "configure export-credentials --format env-no-export" ] &&\n'
        f"echo 'AWS_ACCESS_KEY_ID=A\nAWS_SECRET_ACCESS_KEY=b\nAWS_SESSION_TOKEN={token}'\n"
    )
    (folder / "draft").chmod(0o755)
    (folder / "draft").replace(folder / "aws")
    (folder / "botocore.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("PATH", str(folder), prepend=":")


def tokens(store):
    return {request.headers["x-amz-security-token"] for request in list(store.requests)}


def is_committed(store, step):
    return f"bucket/run/step-{step}/stoker.json" in store.objects


def expire(store, token):
    def fault(request):
        return (400, "ExpiredToken") if request.headers["x-amz-security-token"] == token else None

    store.fault = fault


@pytest.mark.parametrize("way", ["instance", "container", "identity", "role", "sso", "process"])
def test_each_way_to_get_credentials_signs(store, cloud, stack, tmp_path, monkeypatch, way):
    set_profile(tmp_path)
    if way == "instance":
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")  # The service is the mock.
    elif way == "container":
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", cloud.endpoint)
    elif way == "identity":
        (tmp_path / "token").write_text("a signed identity")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
        monkeypatch.setenv("AWS_ROLE_ARN", ROLE)
    elif way == "role":
        keys = "aws_access_key_id = SOURCE", "aws_secret_access_key = secret"
        set_profile(tmp_path, f"role_arn = {ROLE}", "source_profile = default", *keys)
    elif way == "sso":
        start = f"{cloud.endpoint}/start"
        login = tmp_path / ".aws/sso/cache" / f"{hashlib.sha1(start.encode()).hexdigest()}.json"
        login.parent.mkdir(parents=True)
        login.write_text(json.dumps({"accessToken": "login", "expiresAt": "2199-01-01T00:00:00Z"}))
        settings = "sso_region = us-east-1", "sso_account_id = 1", "sso_role_name = trainer"
        set_profile(tmp_path, f"sso_start_url = {start}", *settings)
    else:
        set_profile(tmp_path, PROCESS)
    save_steps(RUN, [1, 2])
    assert restored(RUN) == 2
    assert tokens(store) == {"first"}
    assert all("Credential=FETCHED/" in each.headers["Authorization"] for each in store.requests)
    assert cloud.lookups == 1
    assert "hidden secret" not in stack.log("stager")


def test_the_stager_renews_them_after_the_trainer_has_died(store, cloud, stack, tmp_path):
    set_profile(tmp_path, PROCESS)
    store.fault = lambda request: (503, "ServiceUnavailable") if "/step-1/" in request.key else None
    job = script("""
        checkpoints = stoker.Checkpointer(sys.argv[1])
        checkpoints.save(1, state_of(1))
        os.kill(os.getpid(), 9)
    """)
    assert stack.run(*job, RUN, check=False).returncode == -9
    cloud.token = None
    expire(store, "first")
    eventually(lambda: cloud.lookups > 1)
    assert not is_committed(store, 1)
    cloud.token = "second"
    eventually(lambda: is_committed(store, 1))


def test_they_are_renewed_before_the_store_refuses_them(store, cloud, tmp_path, monkeypatch):
    """The lookup is a script here, since botocore would not hand out keys that end so soon."""
    zone = datetime.timezone(datetime.timedelta(hours=9))
    expiry = datetime.datetime.now(zone) + datetime.timedelta(seconds=2)
    use_aws_command(tmp_path, monkeypatch, f"first\nAWS_CREDENTIAL_EXPIRATION={expiry.isoformat()}")
    with stoker.Checkpointer(RUN) as checkpoints:
        checkpoints.save(1, state_of(1)).wait()
        use_aws_command(tmp_path, monkeypatch, "second")
        eventually(lambda: "second" in tokens(store))


def test_a_job_that_ignores_sigchld_gets_them(store, cloud, stack, tmp_path):
    set_profile(tmp_path, PROCESS)
    job = script("""
        import signal
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        stoker.Checkpointer(sys.argv[1]).save(1, state_of(1)).wait()
    """)
    stack.run(*job, RUN)
    assert is_committed(store, 1)


def test_a_lookup_that_fails_says_why_and_sends_nothing(store, stack, tmp_path):
    assert "no credentials for S3 (botocore found none)" in stack.cli(*LS, check=False).stderr
    set_profile(tmp_path, "credential_process = sh -c 'echo log in first >&2; exit 1'")
    assert "log in first" in stack.cli(*LS, check=False).stderr
    assert not store.requests


def test_without_botocore_the_aws_command_is_asked(store, stack, tmp_path, monkeypatch):
    use_aws_command(tmp_path, monkeypatch, "a token==")
    stack.cli(*LS, check=False)
    assert tokens(store) == {"a token=="}
    assert "needs botocore" in stack.cli(*LS, env={"PATH": str(BIN)}, check=False).stderr


def test_keys_that_leave_their_file_are_not_replaced_by_a_roles(
    store, cloud, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", cloud.endpoint)
    set_profile(tmp_path, "aws_access_key_id = OWN", "aws_secret_access_key = secret")
    with stoker.Checkpointer(RUN) as checkpoints:
        checkpoints.save(1, state_of(1)).wait()
        set_profile(tmp_path)
        checkpoints.save(2, state_of(2))
    assert is_committed(store, 2)
    assert cloud.lookups == 0
