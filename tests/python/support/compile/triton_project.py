"""A project of Triton kernels, which each run builds as a new node would."""

import json
import sys
import uuid

from support.compile.cxx_project import Project
from support.programs import PROGRAMS


def project_in(stack, folder, factor):
    kernels = (PROGRAMS / "triton_kernels.py").read_text()
    settings = f"import triton.language as tl\nFACTOR = tl.constexpr({factor})\n"
    return Project(stack, folder, {"kernels.py": kernels, "settings.py": settings})


def new_node(project, **variables):
    """Returns the variables of a node on which Triton and Inductor have nothing cached."""
    project.run_log.write_text("")
    node = project.folder / uuid.uuid4().hex
    return project.env | {
        "STOKER_TORCH_COMPILE": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "TRITON_CACHE_DIR": str(node / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(node / "inductor"),
        **variables,
    }


def run(project, *command, **variables):
    environment = new_node(project, **variables)
    return project.stack.run(sys.executable, *command, cwd=project.folder, env=environment).stdout


def build(project, *names, **variables):
    """Builds the named kernels. Returns how each was built, and a description of its code."""
    kernels = json.loads(run(project, "kernels.py", *names, **variables).splitlines()[-1])
    return project.results("triton"), kernels
