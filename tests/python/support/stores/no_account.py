"""Keeps the tests away from the AWS account of whoever runs them, and of the machine."""

import os


def forget_account(monkeypatch, folder):
    """Leaves no credentials to find, and turns off the metadata service of a cloud's machine."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(folder / "aws config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(folder / "aws credentials"))
