"""Copies a captured state into a slot and seals it, at once or beside the next training step."""

import contextlib
import functools
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence

import torch

from stoker import InvalidArgument
from stoker._checkpoint import signals
from stoker._checkpoint.accelerator import copies, numa, streams, threads
from stoker._checkpoint.accelerator.pinning import SlotPinner
from stoker._checkpoint.state.objects import Path, show
from stoker._checkpoint.state.tensors import copy_bits, is_dense, is_dense_run
from stoker._native import checkpoint as native

from . import device_digest
from .capture import Capture
from .device_overlap import DeviceOverlap
from .host_overlap import HostOverlap
from .layout import Layout, Transfer
from .write_through import write_through


class _Batch:
    """Copies that happen together. It keeps their sources alive."""

    def __init__(
        self,
        transfers: Sequence[Transfer],
        offsets: Sequence[int],
        sources: Sequence[torch.Tensor],
        addresses: Sequence[int],
        slot: native.Slot,
    ) -> None:
        self.slot = slot
        self.offsets = offsets
        self.direct = array("Q", bytes(8 * len(offsets)))
        # The sources that streams copy and those that torch copies at once, with their offsets.
        self.streamed: list[tuple[int, torch.Tensor]] = []
        self.other: list[tuple[int, torch.Tensor]] = []
        # The sizes, strides and element size of the host tensors that are not dense, by item.
        self.strided: list[tuple[int, Sequence[int], Sequence[int], int]] = []
        for index, item, direct in transfers:
            if direct:
                self.direct[item] = addresses[index]
                continue
            source = sources[index].detach()
            if source.is_cpu and is_dense(source) and not (source.is_conj() or source.is_neg()):
                self.direct[item] = addresses[index]
                self.strided.append((item, source.shape, source.stride(), source.itemsize))
            else:
                kind = self.streamed if streams.owns(source.device) else self.other
                kind.append((offsets[item], source))

    @functools.cached_property
    def memory(self) -> torch.Tensor:
        return torch.frombuffer(self.slot.view(), dtype=torch.uint8)


@contextlib.contextmanager
def filling(save: native.Save) -> Iterator[None]:
    """Aborts `save` on any exception."""
    try:
        yield
    except BaseException as error:
        save.abort(str(error) or type(error).__name__)
        raise


class Staging:
    """Fills the slots of one writer, one save at a time."""

    def __init__(self, writer: native.Writer) -> None:
        self._writer = writer
        self._pinner = SlotPinner(writer)
        self._side_streams: dict[torch.device, torch.Stream] = {}
        self._thread: threading.Thread | None = None
        self._warned_of_pinning = False
        # What made an overlapped copy fail.
        self.failures: dict[native.Save, Exception] = {}

    def expect(self, devices: Iterable[torch.device]) -> None:
        """Says where the state is. Call it before slots are made, so that they suit its GPU."""
        gpu = next(filter(streams.owns, dict.fromkeys(devices)), None) if streams.in_use() else None
        if gpu is not None:
            self._writer.prefer_memory_node(numa.node_of(gpu))
        self._pinner.device = gpu if gpu is not None and gpu.type == "cuda" else None

    def reserve(self, plan: native.Plan, value_bytes: int) -> None:
        """Has slots made, and then pinned, in the background."""
        self.fence()
        self._writer.reserve(plan, value_bytes)
        self._pinner.pin_ahead()

    def take_warnings(self) -> list[str]:
        """The writer's warnings and this object's own, each once."""
        found = self._writer.take_warnings()
        if self._pinner.refusal and not self._warned_of_pinning:
            self._warned_of_pinning = True
            found.append(
                f"CUDA could not pin all of the staging memory ({self._pinner.refusal}); saves are "
                "still correct, but copy from the GPU more slowly"
            )
        return found

    def stage(
        self,
        save: native.Save,
        layout: Layout,
        capture: Capture,
        addresses: Sequence[int],
        *,
        overlap: bool,
    ) -> None:
        """Copies the state into the slot of `save`, and seals it. Call it inside `filling`.

        With `overlap`, the tensors that only an optimizer changes are copied on a thread, which
        then seals the save. `fence` waits for that thread.
        """
        slot = save.slot
        if slot is None:
            transfers = layout.now + layout.later
            write_through(save, {item: capture.tensors[index] for index, item, _ in transfers})
            return

        def batch(transfers: Sequence[Transfer]) -> _Batch:
            return _Batch(transfers, layout.offsets, capture.tensors, addresses, slot)

        if not (overlap and layout.later):
            self._copy_now(save, batch(layout.now + layout.later))
            self._seal(save)
            return
        with contextlib.ExitStack() as cleanup:
            devices, rest = self._fingerprint(layout, capture.tensors)
            host = HostOverlap(rest, capture.tensors)
            cleanup.callback(host.close)
            self._copy_now(save, batch(layout.now + host.refused))
            if not (host.watched or devices):
                self._seal(save)
                return
            arguments = save, batch(host.watched), host, devices, capture.tensor_paths
            finish = functools.partial(self._finish, *arguments)
            self._thread = threads.start(finish)
            if self._thread is None:
                finish()
            cleanup.pop_all()

    def _fingerprint(
        self, layout: Layout, tensors: Sequence[torch.Tensor]
    ) -> tuple[list[DeviceOverlap], list[Transfer]]:
        """Prepares the later copies of each device that can vouch for them, and lists the rest."""
        by_device: dict[torch.device, list[Transfer]] = {}
        for transfer in layout.later:
            by_device.setdefault(layout.form.devices[transfer.tensor], []).append(transfer)
        prepared, rest = [], []
        for device, transfers in by_device.items():
            with contextlib.suppress(torch.OutOfMemoryError):
                if streams.owns(device) and device_digest.works_on(device):
                    if device not in self._side_streams:
                        self._side_streams[device] = torch.Stream(device)
                    side = self._side_streams[device]
                    prepared.append(DeviceOverlap(side, transfers, tensors, layout.offsets))
                    continue
            rest += transfers
        return prepared, rest

    def stage_tensors(
        self, save: native.Save, offsets: Sequence[int], tensors: Sequence[torch.Tensor]
    ) -> None:
        """As `stage`, for an adapter's dense tensors, one for each of a plan's `offsets`."""
        slot = save.slot
        if slot is None:
            write_through(save, dict(enumerate(tensors)))
            return
        transfers = [
            Transfer(at, at, t.is_cpu and is_dense_run(t))
            for at, t in enumerate(tensors)
            if t.numel()
        ]
        addresses = [tensor.data_ptr() for tensor in tensors]
        self._copy_now(save, _Batch(transfers, offsets, tensors, addresses, slot))
        self._seal(save)

    def _copy_now(self, save: native.Save, batch: _Batch) -> None:
        self._pinner.pin(batch.slot)
        try:
            for offset, source in batch.streamed:
                copies.download(batch.memory, offset, source)
            save.copy(batch.direct, strided=batch.strided)
            for offset, source in batch.other:
                copy_bits(copies.shaped_like(batch.memory[offset:], source), source)
        finally:
            # This waits even after a failure, or a copy in flight would land in the next save.
            streams.synchronize({source.device for _, source in batch.streamed})

    def _seal(self, save: native.Save) -> None:
        save.seal()
        self._pinner.pin_ahead()  # The stager may now be making the next slot.

    def _finish(
        self,
        save: native.Save,
        batch: _Batch,
        host: HostOverlap,
        devices: Sequence[DeviceOverlap],
        paths: Sequence[Path],
    ) -> None:
        """Makes the overlapped copies, and seals `save` unless a tensor changed meanwhile."""
        try:
            if devices and threading.current_thread().name == threads.THREAD_NAME:
                threads.adopt(devices[0].device)
            changed = [device.copy(batch.memory) for device in devices]
            save.copy(batch.direct, 1)
            for index in (*changed, host.changed(batch.slot.address, batch.offsets)):
                if index is not None:
                    raise InvalidArgument(
                        f"step {save.step} was not saved: {show(paths[index])} changed while it "
                        "was being copied; with overlap, wait for the save before changing "
                        "parameters or optimizer state anywhere but in optimizer.step"
                    )
            self._seal(save)
        except Exception as error:
            # Its traceback would keep the state and the slot alive for as long as any handle.
            self.failures[save] = error.with_traceback(None)
            save.abort(str(error))
        finally:
            host.close()

    def fence(self) -> None:
        """Returns once no copy is reading the state. It may be interrupted and called again."""
        # A signal handler that ran during the wait may have started another copy.
        while (thread := self._thread) is not None:
            signals.join(thread)
            if self._thread is thread:
                self._thread = None

    def close(self) -> None:
        self.fence()
        self._pinner.close()
