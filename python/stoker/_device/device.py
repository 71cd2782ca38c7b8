"""`stoker.device` and its `Device`, which check Python's arguments and call the native client."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker._device.dlpack import capsule_of
from stoker._device.memory_stats import MemoryStats
from stoker._errors import Error, InvalidArgument, NotFound
from stoker._limited_read import read_limited
from stoker._model.model import Model
from stoker._native import device as native
from stoker._native import model as native_model

Source = str | bytes | os.PathLike[str]
_LARGEST_FILE_MIB = 64
_SUFFIXES = (".c", ".cc", ".comp", ".cpp", ".cu")


def device(
    name: str | Sequence[str], *, debug: bool = False, memory_quota: int | None = None
) -> Device:
    """Opens "cpu", "cuda:0" or the like, or the first of a list that works.

    "cpu@KEY@HOST:PORT" is a device of another host. Each call makes a new client, with its own
    executor and memory. With `debug`, a kernel that writes outside a tensor fails and names it.
    """
    only = not isinstance(name, list | tuple)
    if memory_quota is not None and not (
        isinstance(memory_quota, int) and 0 <= memory_quota < 2**64
    ):
        raise InvalidArgument(f"memory_quota must be a number of bytes, not {memory_quota!r}")
    names = [str(name)] if only else [str(each) for each in name]
    opened = native.open(names, only, bool(debug), memory_quota)
    if not opened.takes_host_memory and native.is_under_mps(opened.uuid):
        warnings.warn(
            f"{opened.name} is shared through NVIDIA MPS, so a kernel that crashes or times out "
            "can end this process and every other on that GPU; stop MPS to have kernels isolated",
            RuntimeWarning,
            stacklevel=2,
        )
    return Device(opened)


def _text(value: object, what: str) -> str:
    if not isinstance(value, str) or value.encode(errors="replace").decode() != value:
        raise InvalidArgument(f"{what} must be a string of valid Unicode, not {value!r}")
    return value


def read_source(source: Source) -> tuple[bytes, bytes]:
    """Returns a kernel's source or binary, and its absolute path, which is empty if it has none."""
    if isinstance(source, str):
        if "{" not in source and (os.path.isfile(source) or source.endswith(_SUFFIXES)):
            raise InvalidArgument(f"a str is source text; for the file, pass Path({source!r})")
        return source.encode(errors="surrogatepass"), b""
    if isinstance(source, bytes):
        return source, b""
    if not isinstance(source, os.PathLike):
        raise InvalidArgument(f"a source is text, bytes or a Path, not a {type(source).__name__}")
    try:
        return read_limited(source, _LARGEST_FILE_MIB), os.fsencode(Path(source).absolute())
    except OSError as error:
        kind = NotFound if isinstance(error, FileNotFoundError) else InvalidArgument
        raise kind(f"cannot read the kernel {source}: {error.strerror}") from error


class Device:
    """One client of one device, with its own executor and memory. `stoker.device` opens one.

    It is thread-safe, and cannot be used in a forked child. As a context manager, it waits for the
    queued work at the end of the block, and then closes.
    """

    def __init__(self, opened: native.Device) -> None:
        self._native = opened
        self._on_host = opened.takes_host_memory
        self.name = opened.name
        self.model = opened.model
        self.uuid = opened.uuid
        self.target = opened.target
        #: The devices that `stoker.device` tried before this one, and why it skipped each.
        self.passed_over = opened.passed_over
        self.default_stream = opened.default_stream()

    def __repr__(self) -> str:
        return f"<stoker device {self.name}: {self.model}>"

    def __enter__(self) -> Device:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                self.synchronize()
        finally:
            self.close()

    def kernel(
        self,
        source: Source,
        name: str,
        *,
        options: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
        signature: str | None = None,
    ) -> native.Kernel:
        """Builds the function `name` from source text, or from the file at a `Path`.

        With `signature`, such as "const float*, long", the bytes or file are a precompiled binary.
        """
        contents, path = read_source(source)
        name = _text(name, "a kernel's name")
        if isinstance(options, str):
            raise InvalidArgument(
                f"options is a list with one word each, such as {options.split()}"
            )
        if signature is not None:
            if isinstance(source, str):
                raise InvalidArgument(
                    "signature= is for a precompiled binary, given as bytes or a pathlib.Path; "
                    "source text needs none"
                )
            return self._native.load(contents, name, _text(signature, "a signature"))
        if contents.startswith(b"\x7fELF"):
            raise InvalidArgument('a precompiled binary needs signature=, such as "float*, long"')
        flags = [_text(option, "an option") for option in options]
        texts = {_text(k, "a header"): _text(v, "a header") for k, v in (headers or {}).items()}
        return self._native.kernel(contents, name, flags, texts, path)

    def load_model(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> Model:
        """Loads a .pt2 archive or an ONNX file. `timeout` is for each call, in seconds.

        An exported program is first built as by `stoker model build`.
        """
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgument(
                f"load_model takes the path of a .pt2 archive or an ONNX file, not a "
                f"{type(path).__name__}; write one with torch.export.save"
            )
        model = Model(native_model.load(self._native, path, timeout))
        if why := model.passed_over.get(self.name):
            warnings.warn(
                f"{os.fspath(path)} runs on the CPU, and not on {self.name}: {why}",
                RuntimeWarning,
                stacklevel=2,
            )
        return model

    def tensor(self, source: object, *, label: str = "") -> native.Tensor:
        """Copies any DLPack producer to the device. `label` names it in faults and statistics."""
        return self._native.tensor(capsule_of(source, self._on_host), _text(label, "a label"))

    def empty(
        self, shape: int | Sequence[int], dtype: object = "float32", *, label: str = ""
    ) -> native.Tensor:
        """Allocates an uninitialised tensor. `dtype` is a name, or a PyTorch or NumPy type."""
        return self._native.empty(shape, dtype, _text(label, "a label"))

    def zeros(
        self, shape: int | Sequence[int], dtype: object = "float32", *, label: str = ""
    ) -> native.Tensor:
        """Allocates a tensor of zeros."""
        tensor = self.empty(shape, dtype, label=label)
        tensor.zero()
        return tensor

    def publish(self, name: str, source: object) -> None:
        """Keeps an unchangeable copy of a tensor in the agent, for other processes to attach."""
        self._native.publish(_text(name, "a name"), capsule_of(source, self._on_host))

    def attach(self, name: str) -> native.Tensor:
        """Maps a published tensor, read-only."""
        return self.attach_all([name])[name]

    def attach_all(self, names: Iterable[str]) -> dict[str, native.Tensor]:
        """Attaches many tensors, such as a state dict's, in far fewer round trips than `attach`."""
        if isinstance(names, str):
            raise InvalidArgument(f"attach_all takes a list of names; use attach({names!r})")
        listed = [_text(name, "a name") for name in names]
        return dict(zip(listed, self._native.attach(listed), strict=True))

    def unpublish(self, name: str) -> None:
        """Removes the name. Those who have attached the tensor keep it."""
        self._native.unpublish(_text(name, "a name"))

    def stream(self) -> native.Stream:
        """Makes a queue whose launches run beside those of the others."""
        return self._native.stream()

    def graph(self) -> native.Graph:
        """Makes an empty graph of launches."""
        return self._native.graph()

    def query(self) -> bool:
        """Whether all queued work has ended."""
        return self._native.query()

    def synchronize(self) -> None:
        """Waits for all queued work. A failed launch raises here at the latest."""
        self._native.synchronize()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps other clients' kernels off the device. Raises `Timeout` if the hold ran out."""
        self._native.hold()
        try:
            yield
        except BaseException:
            with suppress(Error):
                self._native.release()
            raise
        self._native.release()

    def memory_stats(self) -> MemoryStats:
        """Returns sizes and counts as plain JSON data, with recent allocations under "history"."""
        return self._native.memory_stats()

    def empty_cache(self) -> None:
        """Gives back the freed memory that is being kept for reuse."""
        self._native.empty_cache()

    def close(self) -> None:
        """Ends the executor and frees everything now, without waiting for queued work."""
        self._native.close()
