"""Digests all of a rank's replicas, at the cost of reading them once and copying nothing."""

import hashlib

import torch

from stoker._checkpoint.accelerator import copies
from stoker._checkpoint.state.tensors import reach
from stoker._native import checkpoint as native

from . import device_digest
from .layout import Form, RankSet, identical_views


class Replicas:
    """The tensors that some ranks have in common, sorted by name so that all digest them alike."""

    def __init__(self, form: Form, indices: list[int], same_as: dict[int, int]) -> None:
        def name(index: int) -> str:
            return repr((form.tensor_paths[index], form.places[index].offsets))

        self._outline = hashlib.sha256()
        self._solid: list[int] = []  # The tensors in host memory that have no gaps.
        self._solid_sizes: list[int] = []
        self._others: list[int] = []
        lazy = set(form.lazy)
        for index in sorted(indices, key=name):
            shape, strides, dtype = form.shapes[index], form.strides[index], form.dtypes[index]
            described = name(index), name(same_as.get(index, index)), shape, strides, dtype
            self._outline.update(repr(described).encode(errors="backslashreplace"))
            if index in same_as or not (count := shape.numel()):
                continue
            is_solid = reach(shape, strides) == count and 0 not in strides
            if is_solid and form.devices[index].type == "cpu" and index not in lazy:
                self._solid.append(index)
                self._solid_sizes.append(count * dtype.itemsize)
            else:
                self._others.append(index)

    def digest(self, tensors: list[torch.Tensor]) -> bytes:
        addresses = [tensors[index].data_ptr() for index in self._solid]
        digest = self._outline.copy()
        digest.update(b"%r" % native.checksum_memory(addresses, self._solid_sizes))
        others = [tensors[index].detach() for index in self._others]
        try:
            sums = _checksums_of_digests(others, on_host=False)
        except torch.OutOfMemoryError:
            sums = _checksums_of_digests(others, on_host=True)
        digest.update(b"%r" % sums)
        return digest.hexdigest().encode()


def _checksums_of_digests(tensors: list[torch.Tensor], on_host: bool) -> list[int]:
    parts: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        if on_host:
            source = copies.on_host(tensor)
        else:
            source = tensor if device_digest.works_on(tensor.device) else tensor.cpu()
        for piece in device_digest.pieces(source):
            parts.setdefault(tensor.device, []).extend(device_digest.digest(piece))
    joined = [torch.cat(there).cpu() for there in parts.values()]
    return native.checksum_memory([t.data_ptr() for t in joined], [t.nbytes for t in joined])


def replica_sets(form: Form) -> dict[RankSet, Replicas]:
    """This rank's replicas, by the ranks with which it has them in common."""
    indices: dict[RankSet, list[int]] = {}
    for index, place in form.places.items():
        if len(place.replicas) > 1:
            indices.setdefault(place.replicas, []).append(index)
    same_as = identical_views(form) if indices else {}
    return {ranks: Replicas(form, members, same_as) for ranks, members in indices.items()}
