"""Reads what `torch.export.save` wrote, in a process that has none of the model's own code."""

import hashlib
import json
import os
import pickle
import zipfile
from collections import namedtuple
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, TensorArgument
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from stoker._errors import Unsupported
from stoker._model.tree_spec import TreeSpec


def digest(archive: zipfile.ZipFile) -> str:
    """Hashes a program's contents, leaving out the folder's name and the id that each save adds."""
    whole = hashlib.sha256()
    for member in sorted(archive.infolist(), key=lambda member: member.filename):
        name = member.filename.partition("/")[2]
        if name != ".data/serialization_id":
            whole.update(json.dumps([name, member.file_size]).encode())
            with archive.open(member) as contents:
                while part := contents.read(1 << 20):
                    whole.update(part)
    return whole.hexdigest()


def load(file: IO[bytes]) -> torch.export.ExportedProgram:
    """Loads a program. It changes this process's environment and PyTorch's registry of types."""
    with zipfile.ZipFile(file) as archive:
        _check_values(archive)
        graph = json.loads(archive.read(folder_of(archive) + "models/model.json"))
    signature = graph["graph_module"]["module_call_graph"][0]["signature"]
    for node in TreeSpec.parse(signature["out_spec"]).walk():
        if node.kind and node.kind not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            _stand_in_for(node.kind)
    for name, described in graph["graph_module"]["treespec_namedtuple_fields"].items():
        if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            stand_in = namedtuple("stand_in", described["field_names"])  # type: ignore[misc]
            pytree._register_namedtuple(stand_in, serialized_type_name=name)
    # PyTorch would otherwise unpickle whatever its restricted reader refuses.
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
    file.seek(0)
    try:
        return load_pt2(file).exported_programs["model"]
    except pickle.UnpicklingError as error:
        raise Unsupported(
            "its example inputs need unpickling, which Stoker never does to a model; export it "
            "with tensors, numbers, lists and dicts as inputs"
        ) from error


def folder_of(archive: zipfile.ZipFile) -> str:
    return archive.namelist()[0].partition("/")[0] + "/"


def arguments(
    program: torch.export.ExportedProgram,
    written: Collection[str],
    may_be_one: Mapping[str, list[int]],
) -> list[dict[str, object]]:
    """Describes each leaf of the program's inputs, for the package's notes.

    A tensor has its sizes, whether it is among the `written`, and its axes in `may_be_one`. Any
    other leaf has its `repr`.
    """
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    leaves: list[dict[str, object]] = []
    for spec in program.graph_signature.input_specs:
        if spec.kind != InputKind.USER_INPUT:
            continue
        if isinstance(spec.arg, ConstantArgument):
            leaves.append({"name": spec.arg.name, "value": repr(spec.arg.value)})
        elif isinstance(spec.arg, TensorArgument):
            sizes = [str(size).replace(" - ", " + -1*") for size in examples[spec.arg.name].shape]
            name = spec.arg.name
            about = {"sizes": sizes, "written": name in written, "may_be_one": may_be_one[name]}
            leaves.append({"name": name, **about})
        else:
            raise Unsupported(f"its input {spec.arg.name} is dynamic but no tensor; make it one")
    return leaves


def _check_values(archive: zipfile.ZipFile) -> None:
    """Refuses a program whose weights were fake tensors, which PyTorch would load as zeros."""
    for kind in "weights", "constants":
        folder = f"{folder_of(archive)}data/{kind}/"
        listed = json.loads(archive.read(f"{folder}model_{kind}_config.json"))["config"]
        for name, tensor in listed.items():
            has_elements = {"as_int": 0} not in tensor["tensor_meta"]["sizes"]
            if has_elements and not archive.getinfo(folder + tensor["path_name"]).file_size:
                raise Unsupported(
                    f"it holds no values for {name}, as after an export with fake tensors; export "
                    "it with its real weights, for which a CPU will do"
                )


def _stand_in_for(kind: str) -> None:
    """Registers a placeholder for a result's class, such as Hugging Face's `ModelOutput`.

    The real class is not imported here, and compiling needs only its fields.
    """

    @dataclass
    class StandIn:
        children: list[Any]
        context: Any

    pytree.register_pytree_node(
        StandIn,
        lambda node: (node.children, node.context),
        lambda children, context: StandIn(list(children), context),
        serialized_type_name=kind,
    )
