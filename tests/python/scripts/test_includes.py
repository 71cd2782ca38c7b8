"""The check that includes run only as ARCHITECTURE.md says, on a copy of its table."""

import shutil
import subprocess
import sys

import pytest
from support.private_stack import REPOSITORY


@pytest.fixture
def check(tmp_path):
    for folder in ("common/include", "services/client/include", "device_agent/include", "scripts"):
        shutil.copytree(REPOSITORY / folder, tmp_path / folder)
    shutil.copy(REPOSITORY / "ARCHITECTURE.md", tmp_path)

    def run(name, header):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#include <vector>\n#include {header}\n")
        command = [sys.executable, tmp_path / "scripts/includes.py", file]
        result = subprocess.run(command, check=False, capture_output=True, text=True)
        return result.returncode, result.stdout + result.stderr

    return run


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("common/a.cpp", '"stoker/result.h"'),
        ("services/client/model/a.cpp", '"services/schema/agent.capnp.h"'),
        ("compile_worker/a.cpp", '"services/client/cache/uncounted_misses.h"'),
        ("cache_service/a.cpp", "<rocksdb/db.h>"),
        ("device_agent/vulkan/a.cpp", '"stoker/backend.h"'),
        ("device_agent/torch/a.cpp", "<ATen/ATen.h>"),
        ("tests/cpp/a.cpp", '"checkpoint_stager/commit.h"'),
    ],
)
def test_an_include_that_the_table_allows_passes(check, name, header):
    assert check(name, header) == (0, "")


@pytest.mark.parametrize(
    ("name", "header", "home"),
    [
        ("common/a.cpp", "<stoker/cache.h>", "services/client/include/"),
        ("services/client/a.cpp", '"services/host/log.h"', "services/host/"),
        ("services/client/a.cpp", "<rocksdb/db.h>", "<rocksdb/>"),
        ("services/client/include/stoker/a.h", '"common/text.h"', "common/"),
        ("compile_worker/a.cpp", '"checkpoint_stager/commit.h"', "checkpoint_stager/"),
        ("cache_service/a.cpp", '"services/client/cache/uncounted_misses.h"', "services/client/"),
        ("compile_worker/a.cpp", '"services/client/compile/build_plan.h"', "services/client/"),
        ("services/contracts/a.cpp", '"services/client/cache/admin.h"', "services/client/"),
        ("device_agent/a.cpp", "<torch/script.h>", "<torch/>"),
        ("device_agent/a.cpp", '"device_agent/torch/a.h"', "device_agent/torch/"),
        ("device_agent/vulkan/a.cpp", '"device_agent/memory/budget.h"', "device_agent/"),
        ("services/rpc/a.cpp", '"../client/include/stoker/stack.h"', "services/client/include/"),
    ],
)
def test_a_wrong_include_fails_and_is_named(check, name, header, home):
    status, output = check(name, header)
    assert status == 1
    assert output.startswith(f"{name}:2: {header[1:-1]} is from {home}, which")


def test_a_new_folder_needs_a_row(check):
    assert check("new/a.cpp", "<map>") == (
        1,
        "new/a.cpp: its folder has no row in ARCHITECTURE.md\n",
    )
