"""Credentials files, read as Amazon's tools read them."""

import pytest

LS = ["stoker", "checkpoint", "ls", "s3://bucket/run"]
KEYS = "aws_access_key_id = RIGHT\naws_secret_access_key = secret\n"
LONG = "a" * 60


@pytest.mark.parametrize(
    ("profile", "text"),
    [
        ("default", "\ufeff[ default ] ; mine\r\n" + KEYS.replace("\n", "\r\n")),
        ("default", "[default]\n  AWS_Access_Key_Id: RIGHT\n  aws_secret_access_key=a=b\n"),
        ("default", f"[default]\n# no\n\ns3 =\n  aws_access_key_id = NESTED\n{KEYS}"),
        (f"{LONG}2", f"[{LONG}1]\naws_access_key_id = OTHER\n[{LONG}2]\n{KEYS}"),
    ],
)
def test_the_profiles_own_key_signs(shared_stack, store, tmp_path, monkeypatch, profile, text):
    (tmp_path / "credentials").write_bytes(text.encode())
    monkeypatch.setenv("AWS_PROFILE", profile)
    shared_stack.run(*LS, check=False)
    assert "Credential=RIGHT/" in store.signature


@pytest.mark.parametrize("line", ["words alone", "[unclosed = 1"])
def test_a_bad_line_is_named(shared_stack, store, tmp_path, line):
    (tmp_path / "credentials").write_text(f"[default]\n{KEYS}\n{line}\n")
    result = shared_stack.run(*LS, check=False)
    assert "credentials:5: expected [PROFILE] or KEY = VALUE" in result.stderr
    assert store.signature is None
