"""How long each library's save stalls training, with Stoker's adapter and by itself."""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import adapter_jobs
import report
from private_home import private_home

BUILD = Path(__file__).parents[1] / "build"
#: `scripts/setup --bench` installs DeepSpeed and torchtitan here.
LIBRARIES = BUILD / "libraries/site-packages"
#: Each size of the state, with how many jobs save it, and the most of stock's stall that is wanted.
SIZES = {"10 MB": (10**7, 7, 1.0), "1 GB": (10**9, 1, 0.2)}


def stalls(library: str, size: int, is_staged: bool, directory: Path) -> list[float]:
    """Runs a new process beside a new stager, and returns the stall of each save."""
    context = multiprocessing.get_context("forkserver")
    with (
        private_home() as home,
        tempfile.TemporaryDirectory(dir=directory) as folder,
        ProcessPoolExecutor(1, context) as process,
    ):
        job = process.submit(adapter_jobs.run, library, size, is_staged, folder, str(home.folder))
        return job.result()


def compare(library: str, label: str, directory: Path) -> list[str]:
    size, rounds, most = SIZES[label]
    first: dict[bool, list[float]] = {True: [], False: []}
    later: dict[bool, list[float]] = {True: [], False: []}
    for is_staged in report.interleaved([False, True], rounds):
        found = stalls(library, size, is_staged, directory)
        print(library, label, "staged" if is_staged else "stock", found, file=sys.stderr)
        first[is_staged].append(found[0])
        later[is_staged] += found[1:]
    cells = []
    for saves, samples, limit in (("first save", first, 1.0), ("later saves", later, most)):
        what = f"{library}, {label}, {saves}"
        check = report.at_most(what, samples[True], "", samples[False], limit)
        cells += [f"{check.figure} / {check.peer.rstrip(', ')}", report.judged(check)]
    return [library, label, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--libraries", nargs="+", choices=adapter_jobs.JOBS, default=adapter_jobs.JOBS
    )
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--directory", type=Path, default=BUILD, help="on the disk to measure")
    options = parser.parse_args()
    sys.path.append(str(LIBRARIES))
    os.environ["PYTHONPATH"] = str(LIBRARIES)  # The server that forks the jobs reads only this.
    os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    multiprocessing.set_forkserver_preload(adapter_jobs.PRELOADED)
    rows = [
        compare(library, label, options.directory)
        for library in options.libraries
        for label in options.sizes
    ]
    header = ["", "State", "First save: Stoker / stock", "Result", "Later saves", "Result"]
    print(report.table(header, rows))


if __name__ == "__main__":
    main()
