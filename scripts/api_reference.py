"""Describes the public Python and C++ interfaces from their sources, for scripts/reference.py.

Nothing is imported, so the adapters' libraries need not be installed.
"""

import ast
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "python/stoker"
HEADERS = [
    *sorted(ROOT.glob("services/client/include/stoker/*.h")),
    ROOT / "common/include/stoker/result.h",
]
#: Users make objects of these classes themselves. Those of the rest come from calls.
CONSTRUCTED = {"CheckpointEngine", "Checkpointer", "RngState", "StorageReader", "StorageWriter"}
#: Their methods are another library's interface, which only that library calls.
PLUG_INS = {
    "CheckpointEngine",
    "CheckpointIO",
    "CheckpointManager",
    "StorageReader",
    "StorageWriter",
}

Definition = ast.FunctionDef | ast.ClassDef


def source_of(module: str) -> Path:
    path = PACKAGE.parent.joinpath(*module.split("."))
    choices = [path.with_suffix(".py"), path.with_suffix(".pyi"), *path.glob("__init__.py*")]
    return next(each for each in choices if each.exists())


def find(source: Path, name: str) -> Definition | None:
    """Follows a module's imports to the function or class that it calls `name`."""
    tree = ast.parse(source.read_text("utf-8"))
    for node in tree.body:
        if isinstance(node, Definition) and node.name == name:
            return node
    for statement in ast.walk(tree):
        if isinstance(statement, ast.ImportFrom) and name in (
            each.name for each in statement.names
        ):
            parents = source.relative_to(PACKAGE.parent).parts[: -statement.level]
            return find(source_of(".".join([*parents, statement.module or ""])), name)
    return None


def is_shown(member: ast.stmt, owner: str) -> bool:
    if isinstance(member, ast.AnnAssign):
        return not ast.unparse(member.target).startswith("_")
    if not isinstance(member, ast.FunctionDef):
        return False
    if member.name == "__init__":
        return owner in CONSTRUCTED
    if owner in PLUG_INS:
        return member.name == "exists"
    return member.name == "__call__" or not member.name.startswith("_")


def outline(node: ast.stmt) -> ast.stmt:
    """Leaves a definition's signature, its docstring and its public members."""
    if isinstance(node, Definition):
        body = node.body[:1] if ast.get_docstring(node) else []
        if isinstance(node, ast.ClassDef):
            body += [outline(each) for each in node.body if is_shown(each, node.name)]
            node.bases = [each for each in node.bases if not ast.unparse(each).startswith("_")]
        node.body = body or [ast.Expr(ast.Constant(...))]
        kept = ("property", "staticmethod", "classmethod", "contextlib.contextmanager")
        node.decorator_list = [each for each in node.decorator_list if ast.unparse(each) in kept]
    return node


def public_definitions(source: Path) -> Iterator[Definition]:
    names = re.search(r"^__all__ = (\[.*?\])", source.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    assert names is not None, f"{source} has no __all__"
    return filter(None, (find(source, name) for name in ast.literal_eval(names[1])))


def stub_block(definitions: list[Definition]) -> str:
    text = "\n".join(ast.unparse(outline(each)) for each in definitions)
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename=reference.pyi", "-"]
    return f"```python\n{subprocess.check_output(command, input=text, text=True, cwd=ROOT)}```\n"


def python() -> str:
    sections, errors = [], []
    for definition in sorted(
        public_definitions(PACKAGE / "__init__.py"), key=lambda d: d.name.lower()
    ):
        if find(PACKAGE / "_errors.py", definition.name):
            errors.append(definition)
        else:
            sections.append(f"## stoker.{definition.name}\n\n{stub_block([definition])}")
    sections.append(f"## Errors\n\n{stub_block(errors)}")
    for source in sorted(PACKAGE.glob("[a-z]*.py")):
        sections.append(
            f"## stoker.{source.stem}\n\n{stub_block(list(public_definitions(source)))}"
        )
    return "\n".join(sections)


def cpp() -> str:
    sections = []
    for header in HEADERS:
        text = re.sub(r"^#(pragma|include) .*\n", "", header.read_text("utf-8"), flags=re.MULTILINE)
        text = re.sub(r"\n* private:\n.*?^(?=\};)", "\n", text, flags=re.MULTILINE | re.DOTALL)
        sections.append(f"## stoker/{header.name}\n\n```cpp\n{text.strip()}\n```\n")
    return "\n".join(sections)
