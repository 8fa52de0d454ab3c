"""Run independent tasks on this machine's cores or on Ray, and give the results in order."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from wdsload.common.processes import in_processes
from wdsload.errors import WorkerError
from wdsload.job.cores import usable_cores


def run_tasks(
    function: Callable[[Any], Any],
    tasks: Iterable[Any],
    *,
    workers: int | None = None,
    ray: str | None = None,
) -> Generator[Any, None, None]:
    """Yield `function(task)` for each task, in order.

    Tasks are drawn only as workers become free, so they need not all be in memory. A task may be
    run twice. No worker outlives the iteration, or this process.
    """
    if ray is not None:
        from wdsload.pack.ray_tasks import run_on_ray

        return run_on_ray(function, tasks, ray, workers)
    return _run_locally(function, iter(tasks), usable_cores() if workers is None else workers)


def _run_locally(
    function: Callable[[Any], Any], tasks: Iterator[Any], workers: int
) -> Generator[Any, None, None]:
    try:
        yield from in_processes(function, tasks, workers)
    except BrokenProcessPool as error:
        raise WorkerError(
            "a worker process was killed, perhaps for lack of memory. "
            "Run the command again to continue, with fewer --workers if it happens again."
        ) from error
