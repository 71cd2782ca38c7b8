"""Runs a library's own save of a folder, with its large files sent to the stager."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from stoker import Error
from stoker._adapters import readers
from stoker._adapters.paths import AnyPath, local
from stoker._checkpoint import signals
from stoker._job import progress
from stoker._patches.checkpoints import file_writers

from . import choice, commit, contents, file_list
from .layout import Layout
from .ranks import Ranks
from .staged_files import StagedFiles


class FolderSaver:
    """Saves one folder after another for one trainer. Each save first waits for the one before."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._last: _Save | None = None
        self._followed: readers.Watch | None = None

    @contextlib.contextmanager
    def saving(
        self,
        folder: AnyPath,
        ranks: Ranks,
        *,
        before: Callable[[], object] = lambda: None,
        on_success: Callable[[], object] = lambda: None,
        on_failure: Callable[[], object] = lambda: None,
        also_changes: Collection[str] = (),
    ) -> Iterator[None]:
        """The library saves in this block. When that ends, the checkpoint survives the process.

        The three functions run on leaders: before the folder is touched, once the save is durable,
        and once a failed one has been undone. `also_changes` has the files that they write.
        """

        save: _Save

        def begin() -> None:
            nonlocal save
            self.wait()
            if ranks.is_leader:
                before()
            save = _Save(Path(local(folder)), self._layout, ranks, on_success, on_failure)

        with progress.Saving():
            ranks.exchange(begin)
            try:
                with file_writers.redirected(save.staged):
                    yield
                save.finish(also_changes)
            except BaseException:
                save.abandon()
                raise
            finally:
                self._last = save

    @contextlib.contextmanager
    def following(self, folder: AnyPath) -> Iterator[None]:
        """In this block, a rank adds its own small files to a save that a leader makes alone."""
        readers.forget(self._followed)
        yield
        path = local(folder)
        wait = functools.partial(commit.await_leader, Path(path))
        self._followed = readers.Watch(readers.uses_of_folder(path, ()), wait)
        readers.watch(self._followed)

    def outcome(self) -> Exception | None:
        """Waits for this rank's part of the last save, and returns its failure without raising."""
        return self._last.thread.outcome() if self._last and self._last.thread else None

    def wait(self, *, for_all_ranks: bool = False) -> None:
        """Waits for this rank's part of the last save, and raises its failure once.

        A leader's part ends when the whole checkpoint is durable. This uses no collective.
        """
        if (last := self._last) is not None and last.thread is not None:
            last.thread.outcome()
            if for_all_ranks:
                last.await_files(raises=False)
            readers.forget(last.watch)
            last.thread.wait()


class _Save:
    """One rank's part in one save. Making it prepares the folder."""

    def __init__(
        self,
        folder: Path,
        layout: Layout,
        ranks: Ranks,
        on_success: Callable[[], object],
        on_failure: Callable[[], object],
    ) -> None:
        self._folder, self._layout, self._ranks = folder, layout, ranks
        self._on_success, self._on_failure = on_success, on_failure
        self.staged = StagedFiles(folder, layout)
        self.thread: commit.Commit | None = None
        self.watch: readers.Watch | None = None
        if ranks.is_leader:
            choice.known_intact.discard(str(folder))
            self._is_new = not folder.exists()
            if not self._is_new:  # The stager may still be writing a dead trainer's files there.
                choice.await_stagers(folder, Ranks())
            contents.prepare(folder, layout)
            self._times_before = self._modification_times()

    def _modification_times(self) -> dict[str, int]:
        names = file_list.owned_files(self._folder, self._layout)
        return {name: (self._folder / name).stat().st_mtime_ns for name in names}

    def _written_by_library(self, staged: Collection[str]) -> list[str]:
        suffix = file_list.MANIFEST_SUFFIX
        sharded = tuple(f"{os.path.dirname(name)}/" for name in staged if name.endswith(suffix))
        return [
            name
            for name, time in self._modification_times().items()
            if self._times_before.get(name) != time
            and not (name in staged or name.startswith(sharded))
        ]

    def finish(self, also_changes: Collection[str]) -> None:
        """Lists every rank's files, and starts the thread that sees the save through."""
        ranks, folder = self._ranks, self._folder
        by_rank = ranks.exchange(lambda: dict(self.staged.entries))
        self.staged.stop_watching()
        if ranks.is_leader and self._layout.last_file is not None:
            # Or the library, run without Stoker, would take the folder for whole too soon.
            self.staged.move_behind_the_rest(self._layout.last_file)
            self.staged.stop_watching()
            by_rank[ranks.rank] = self.staged.entries
        staged = {name: facts for rank in ranks.sharing for name, facts in by_rank[rank].items()}
        conclude = functools.partial(commit.tell_leader, folder, ranks.rank)
        if ranks.is_leader:
            written = self._written_by_library(staged)
            entries = staged | {name: file_list.describe(folder / name) for name in written}
            with readers.not_waiting():
                unchecked = set(file_list.written_by_hooks(folder, self._layout)) - set(entries)
            file_list.write(folder, entries, sorted(unchecked))
            others = {rank: by_rank[rank] for rank in ranks.sharing if rank != ranks.rank}
            conclude = functools.partial(self._conclude, written, staged, others)
        awaited = {*also_changes, *(str(folder / name) for name in staged)}
        with signals.Hold():
            thread = self.thread = commit.Commit(folder, self.staged.writes, conclude)
            try:
                thread.start()
            except RuntimeError:  # Python is exiting, or the process may have no more threads.
                thread.run()
            self.watch = readers.Watch(
                readers.uses_of_folder(str(folder), awaited),
                self.await_files,
                is_over=lambda: ranks.is_leader and not (thread.is_alive() or thread.failure),
            )
            readers.watch(self.watch)

    def _conclude(
        self,
        written: list[str],
        staged: file_list.Entries,
        others: dict[int, file_list.Entries],
        failure: Exception | None,
    ) -> None:
        theirs = commit.await_other_ranks(self._folder, others)
        if (failure := failure or theirs) is not None:
            self._undo([*staged, *written])
            raise failure
        commit.make_durable(self._folder, written, staged)
        self._on_success()

    def _undo(self, names: list[str]) -> None:
        with contextlib.suppress(Error, OSError):  # The save's own failure matters more.
            contents.roll_back(self._folder, names, is_new=self._is_new)
            self._on_failure()

    def await_files(self, *, raises: bool = True) -> None:
        if self.thread and (failure := self.thread.outcome()) and raises:
            raise failure
        if not self._ranks.is_leader:
            with readers.not_waiting():
                commit.await_leader(self._folder)

    def abandon(self) -> None:
        """Gives up a save that raised. Other ranks may still write, so their folder is left."""
        self.staged.stop_watching()
        if self.thread is None and self._ranks.size == 1 and self._ranks.is_leader:
            commit.wait_for_all(self.staged.writes)
            with contextlib.suppress(OSError):
                self._undo([*self.staged.entries, *self._written_by_library(self.staged.entries)])
