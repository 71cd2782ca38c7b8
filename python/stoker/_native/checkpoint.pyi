"""The native half of checkpoints: staging, committing and verified reading.

Nothing here knows torch. Addresses are plain integers that the caller keeps valid for the length
of the call. Every call that copies or waits releases the GIL, and waits can be interrupted by
Ctrl-C. Failures are `stoker.Error`s.

Saving: `Writer.begin` -> `Save.copy` (any number of times) -> `Save.seal` -> `Writer.check`.
Restoring: `Writer.restore` -> (for each step that it tries) `Snapshot` -> `Snapshot.read`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias

from typing_extensions import Buffer

_Kind: TypeAlias = Literal["tensor", "pickle", "bytes"]

def new_attempt() -> str:
    """A random attempt id. One rank makes it, and every rank gives it to its `Writer`."""

class Item:
    """One thing that this rank stages.

    kind:
        "tensor": row-major raw bytes. `dtype` is torch's name without "torch."; every dtype that
        `torch.save` takes is known, except the quantized ones (stage their integers).
        "pickle": a plain pickle of any protocol, given afresh at each save. It is framed as a
        `torch.save` archive, so stock DCP loads the value.
        "bytes": given afresh at each save and stored as it is. Stock DCP calls `torch.load` on it.
    shape, offsets, sizes:
        The whole tensor's shape, and the piece of it that this item holds (by default, all). A
        rank may list several pieces of a key.
    per_rank:
        False: the pieces that all ranks list under `key` must tile the tensor exactly, and a value
        is listed by one rank only; otherwise the save fails. So list a replica on one rank.
        True: ranks have values of their own under `key`; stock DCP sees the lowest holder's.
    holder:
        For a per-rank item, the rank whose value it is a piece of (by default, this one). The
        pieces of one key and holder must tile, and are read with `rank=holder`.
    alias_of:
        The index in the plan of an earlier tensor with the same dtype and sizes, whose record this
        item shares. Its own address is ignored.
    path:
        Where the key lies in the nested state, for DCP's `planner_data`. Optional.
    optimizer:
        For a parameter, the position among the state's optimizers of the one that trains it.
    loads_as:
        For a tensor that carries another value's bytes, what stock DCP is to make of it: "bytes",
        "bytearray", or an array of this NumPy dtype, each of whose elements is the last axis.
    """

    def __init__(
        self,
        key: str,
        kind: _Kind = "tensor",
        dtype: str = "",
        shape: Sequence[int] = (),
        offsets: Sequence[int] | None = None,
        sizes: Sequence[int] | None = None,
        device: str = "cpu",
        per_rank: bool = False,
        alias_of: int | None = None,
        path: Sequence[str | int] = (),
        holder: int | None = None,
        optimizer: int | None = None,
        loads_as: str = "",
    ) -> None: ...

class Plan:
    """A rank's items, laid out. Immutable; the stager gets it once for as long as it is reused."""

    def __init__(self, items: Sequence[Item]) -> None: ...
    @staticmethod
    def archive(records: Sequence[tuple[str, int]]) -> Plan:
        """The plan of one ordinary `.pt` file, from each record's name and size in bytes.

        Names are those that `torch.save` passes to `write_record`: "data.pkl", "byteorder",
        "data/0" and so on, and also "version". Leave ".format_version" out: it promises PyTorch's
        own spacing of records. Each record counts as a tensor in `offsets` and `Save.copy`.
        """

    @staticmethod
    def plain(records: Sequence[tuple[str, int]]) -> Plan:
        """As `archive`, for a file that is the records' bytes end to end, and so not aligned."""

    @property
    def offsets(self) -> list[int]:
        """Where each tensor item's bytes start in any slot (multiples of 64), in plan order."""

class Slot:
    """Shared memory of the stager's, mapped for as long as this object lives."""

    @property
    def id(self) -> int:
        """Never reused within a process."""

    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    def view(self) -> memoryview:
        """All of it, writable. Keep the slot alive while the view is in use."""

class Save:
    """One save of one rank: first a slot to fill, then a handle to wait on. Thread-safe."""

    @property
    def step(self) -> int: ...
    @property
    def slot(self) -> Slot | None:
        """None unless it is being filled and has memory. Without memory, call `write_through`."""

    @property
    def state(self) -> Literal["filling", "staged", "durable", "skipped", "failed"]:
        """As last heard from the stager; `done` asks again."""

    @property
    def file_crc(self) -> int:
        """The CRC-32 of the file of a `Plan.plain`, once it is sealed or written through."""

    def copy(
        self,
        addresses: Buffer,
        threads: int = 0,
        strided: Sequence[tuple[int, Sequence[int], Sequence[int], int]] = (),
    ) -> None:
        """Copies host tensors into the slot.

        `addresses` holds one uint64 for each tensor item, in plan order, as `array("Q")` does. A
        zero leaves that tensor to another call, or to the caller, who writes it at its
        `Plan.offsets`. `threads=0` picks a number from the size and the CPUs. `strided` has the
        position, sizes, strides and element size of each tensor that is not contiguous.
        """

    def seal(self) -> None:
        """Hands the slot to the stager. On return the save survives this process."""

    def write_through(self, more: Callable[[int, int], tuple[int, int]]) -> None:
        """Sends the tensors straight to storage, and returns once this rank's part is durable.

        `more(tensor, offset)` gives the address and size of that tensor's next dense bytes.
        """

    def abort(self, reason: str) -> None:
        """Gives up an unsealed save; other ranks' saves of the step fail with `reason`."""

    def done(self) -> bool:
        """Whether it is durable, skipped or failed. Does not wait."""

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the step is committed by all ranks, or raises why not.

        A memory-only step is sent to storage now if it is still held. Raises `Timeout` after
        `timeout` seconds, and `Overloaded` for a skipped step.
        """

class StorageSchedule:
    """Which steps go to storage: one in `every` (1 or more), and multiples of `keep_every`."""

    def __init__(self, every: int, keep_every: int) -> None: ...
    @property
    def slots(self) -> int: ...
    def resume_from(self, step: int | None) -> None: ...
    def advance_to(self, step: int) -> bool:
        """Notes a save, and says whether it goes to storage."""

class Writer:
    """One rank's saves. Thread-safe, with one unsealed save at a time.

    It reaches the stager at the first `reserve` or `begin`. If the stager dies, the next call
    reaches or starts another and resubmits what was pending. Ranks number their saves by counting
    calls of `begin` and `abandon`, failed ones too, so all must make the same calls.

    directory:
        Steps go to `directory/step-<step>`. With None, each `begin` names its own `path`, and
        there is no retention, no refusal of a second writer and no guard against overwriting.
    attempt:
        From `new_attempt`; may be left out when `world_size` is 1.
    keep, keep_every:
        Keep the newest `keep` committed steps (0: all), and every multiple of `keep_every`.
    when_behind:
        What `begin` does while storage holds up every slot.
    slots:
        How many snapshots this rank may hold. Use 3 with memory-only steps.
    commit_timeout:
        Seconds that a written part waits for the other ranks' before the save fails, naming them.
        A rank that is known to have died or failed is named at once.
    """

    def __init__(
        self,
        directory: str | None,
        *,
        attempt: str = "",
        rank: int = 0,
        world_size: int = 1,
        keep: int = 0,
        keep_every: int = 0,
        when_behind: Literal["wait", "skip"] = "wait",
        slots: int = 2,
        commit_timeout: float = 600.0,
        metric: str | None = None,
        prefers_high: bool = False,
        keep_best: int = 0,
    ) -> None: ...
    def allow_overwrite(self) -> None:
        """Lets the first save be at or below an existing step."""

    def restore(
        self,
        step: int | None,
        rewind: bool,
        gather: Callable[[bytes], list[bytes]],
        fill: Callable[[Step], None],
        best: bool = False,
        prefers_high: bool | None = None,
    ) -> tuple[int | None, list[str]]:
        """Calls `fill` with each step to try, and returns the one that it took and any warnings.

        Every rank calls it. `gather` returns every rank's bytes. `fill` must raise alike on all
        ranks: `Corrupt` has the next step tried, and `NotFound` has the directory listed again.
        """

    def reserve(self, plan: Plan, value_bytes: int = 0) -> None:
        """Starts making, locking and pre-faulting slots in the background. Never raises."""

    @property
    def is_reserving(self) -> bool:
        """Whether slots are being made in the background, which `slots` may not list yet."""

    def prefer_memory_node(self, node: int) -> None:
        """Has later slots made on that NUMA node while it has room, or anywhere if it is -1."""

    def begin(
        self,
        step: int,
        plan: Plan,
        values: Sequence[bytes] = (),
        structure: bytes = b"",
        *,
        durable: bool = True,
        path: str | None = None,
        awaited: bool = False,
        metrics: Mapping[str, bool | int | float | str] = {},
    ) -> Save:
        """Takes a slot, and copies `values` and `structure` into it.

        values: one for each "pickle" or "bytes" item, in plan order.
        structure: this rank's opaque description of the state. C++ clients leave it empty.
        durable: False keeps the step in memory only, until a wait, `close` or this process's death.
        path: for a writer without a directory: the checkpoint directory to write, or the file if
            the plan is a `Plan.archive` or `Plan.plain`. Either is replaced atomically.
        awaited: the caller will do nothing until the save is durable, so no large slot is made.

        The first call refuses a second live writer, and a directory with steps that this job has
        not seen. If it is interrupted, calling it again for the same step continues the same save.
        """

    def abandon(self, step: int, reason: str) -> None:
        """In place of `begin`, when this rank cannot save: the others fail with `reason`."""

    def take_warnings(self) -> list[str]:
        """Once, the trouble that is no failure: skipped steps, NaNs, or memory that is short."""

    def check(self) -> None:
        """Raises, once, the failures that no `wait` has raised. Makes no round trip.

        Call it after `begin`, and after `seal` where possible, so that ranks stay in step.
        """

    def slots(self) -> list[Slot]:
        """The slots mapped now. One that is no longer listed can be unregistered and dropped."""

    def close(self, keep_snapshot: bool = False) -> None:
        """Sends the newest step to storage, waits for all that is pending, then does `check`.

        Slots are freed, unless `keep_snapshot` leaves them for a restart, as a death would.
        Idempotent, and does nothing in a forked child.
        """

class Step:
    """A checkpoint that was found. Across ranks, (`attempt`, `sequence`) identifies it."""

    @property
    def step(self) -> int: ...
    @property
    def path(self) -> str: ...
    @property
    def status(
        self,
    ) -> Literal[
        "committed", "staged", "written", "incomplete", "damaged", "unreadable", "foreign"
    ]:
        """As in docs/reference/checkpoints.md, but a step that has diverged keeps its own."""

    @property
    def shown_status(self) -> str:
        """The status that users see."""

    @property
    def metrics(self) -> dict[str, bool | int | float | str]: ...
    @property
    def problem(self) -> str:
        """Why it is damaged."""

    @property
    def in_memory(self) -> bool:
        """Whether this node's stager, or its peer, holds any part of it."""

    @property
    def attempt(self) -> str: ...
    @property
    def sequence(self) -> int: ...
    @property
    def saved_at(self) -> int:
        """Nanoseconds since 1970; later saves into a directory always have greater values."""

    @property
    def world_size(self) -> int: ...

def check_metrics(metrics: Mapping[str, bool | int | float | str]) -> None:
    """Raises `InvalidArgument` if they are too large to store with a step."""

def fail_at_exit() -> None:
    """Makes this process exit with 1 if it would have exited with 0."""

def checksum_memory(addresses: list[int], sizes: list[int]) -> list[int]:
    """The CRC-32 of each of these runs of host memory, which several threads read."""

def crc32(data: Buffer, previous: int = 0) -> int:
    """As `zlib.crc32`, but several times as fast."""

def prefer_huge_pages(blocks: Sequence[tuple[int, int]]) -> None:
    """Asks for huge pages under newly allocated memory, given by addresses and sizes."""

def sum_words(runs: Sequence[tuple[int, int]], row_words: int) -> list[bytes]:
    """For each (address, size), the sums of its whole rows of 64-bit words, then of the columns."""

def await_queued_writes(path: str) -> None:
    """Waits until this node's stager has written what it has queued at or under `path`.

    That includes the flush of a dead trainer's snapshots. Starts no stager.
    """

def list_steps(directory: str) -> list[Step]:
    """Every step in storage or in this node's memory, most recently saved first.

    Incomplete steps come last. A step number appears twice if a newer save of it is only staged.
    """

def find_step(path: str) -> Step | None:
    """The checkpoint in the directory `path` itself, whatever its name."""

class Entry:
    """A key of a checkpoint, with its pieces joined."""

    @property
    def key(self) -> str: ...
    @property
    def kind(self) -> _Kind: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def device(self) -> str: ...
    @property
    def loads_as(self) -> str: ...
    @property
    def per_rank(self) -> bool: ...
    @property
    def alias_of(self) -> str | None:
        """The key whose record it shares."""

    @property
    def path(self) -> list[str | int]: ...
    @property
    def checksum(self) -> int | None:
        """The CRC-32 of its bytes, unless it was saved in several pieces."""

_Read: TypeAlias = tuple[str, int, Sequence[int] | None, Sequence[int] | None, Sequence[int] | None]

class Snapshot:
    """An open checkpoint. Whatever is read is checked against its checksum.

    Parts come from this node's memory where it has them (unless `memory` is False), else from
    storage. Damage raises `Corrupt`, naming the file and the key; destinations may by then be
    partly overwritten. After `Corrupt` with `source == "memory"`, a committed step is worth
    opening again with `memory=False`. In every method, `rank` is the saving rank whose per-rank
    items are meant; shared items are seen from any. A step that a running job has pruned or
    replaced since it was listed raises `NotFound`: list again.
    """

    def __init__(self, step: Step, memory: bool = True) -> None: ...
    @property
    def world_size(self) -> int: ...
    @property
    def source(self) -> Literal["memory", "peer", "storage"]:
        """The furthest that a tensor has been read from; until then, the nearest with a part."""

    def open_all_parts(self) -> None:
        """Reads every rank's index now. Otherwise each is read when it is first needed."""

    def structure(self, rank: int) -> bytes: ...
    def entries(self, rank: int) -> list[Entry]: ...
    def values(self, keys: Sequence[str], rank: int) -> list[bytes]:
        """What was given to `Writer.begin` for these "pickle" or "bytes" items."""

    def read(self, requests: Sequence[_Read], rank: int) -> None:
        """Streams regions of tensors into host memory, on several threads.

        A request is (key, address, offsets, sizes, strides). `offsets` and `sizes` pick a region
        of the whole tensor, however it was sharded (None: all). `strides` are the destination's,
        in elements (None: contiguous). Each record that is touched is read once, whole.
        """

    def verify(self) -> None:
        """Reads every byte of every file, and raises the first thing that is wrong."""

    def close(self) -> None:
        """Lets go of the stager's memory. Call it before the next save."""
