"""A process does not report success if one of its saves failed and nobody heard of it."""

import json
import sys

import pytest
from support.faults.faulty_storage import Storage
from support.private_stack import PrivateStack
from support.programs import script_endings


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with PrivateStack(tmp_path_factory.mktemp("home")) as stack:
        storage = Storage(stack)
        try:
            storage.fail("/bad")
            result = stack.run(
                sys.executable, script_endings.__file__, tmp_path_factory.mktemp("ends")
            )
        finally:
            storage.crash()
    return json.loads(result.stdout)


@pytest.mark.parametrize("ending", script_endings.ENDINGS)
def test_the_exit_status_tells_whether_a_save_failed_unheard(results, ending):
    status, errors = results[ending]
    assert status == script_endings.ENDINGS[ending][0], errors
    assert status == 0 or "was not saved" in errors
