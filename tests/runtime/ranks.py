"""Long-lived gloo ranks that run test functions, so that torch is imported once and not per test.

    def _on_each_rank(size):            # at module level, so that a rank can import it
        assert dist.get_world_size() == size

    def test_something(two_ranks):
        two_ranks.run(_on_each_rank, 2)

Arguments and results are pickled. After a failure the ranks may be out of step, so they are
replaced; `restart()` does the same for a test that breaks its group on purpose.
"""

import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

GROUP_TIMEOUT = timedelta(seconds=int(os.environ.get("EPWEAVE_TEST_TIMEOUT", "60")))
_running = set()


class RankError(AssertionError):
    pass


class Ranks:
    def __init__(self, size, path=(), preload=()):
        """`path` goes first on each rank's import path. `preload` is imported before forking."""
        self.size = size
        self._path = [str(folder) for folder in (*path, Path(__file__).parent)]
        self._preload = list(preload)
        self._launcher = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.restart()

    def run(self, function, *args, seconds=180, grace=3, **kwargs):
        """Calls `function` on every rank and returns the results by rank.

        Once one has failed, the others get `grace` seconds to report.
        """
        self.start()
        home = str(Path(sys.modules[function.__module__].__file__).parent)
        for pipe in self._pipes:
            pipe.send((home, pickle.dumps((function, args, kwargs))))
        results, failures = {}, {}
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        deadline = time.monotonic() + seconds
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    succeeded, value = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    succeeded, value = False, "the process died"
                (results if succeeded else failures)[rank] = value
                if not succeeded:
                    deadline = min(deadline, time.monotonic() + grace)
        failures |= dict.fromkeys(waiting.values(), "did not finish")
        if failures:
            self.restart()
            raise RankError("\n".join(f"rank {rank}: {text}" for rank, text in failures.items()))
        return [results[rank] for rank in range(self.size)]

    def start(self):
        if self._launcher is not None:
            return
        self._folder = tempfile.TemporaryDirectory(prefix="epweave-ranks-")
        self._pipes, theirs = zip(*(Pipe() for _ in range(self.size)), strict=True)
        handles = [pipe.fileno() for pipe in theirs]
        path = os.pathsep.join(filter(None, [*self._path, os.environ.get("PYTHONPATH")]))
        settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        self._launcher = subprocess.Popen(
            [sys.executable, __file__, self._folder.name, ",".join(self._preload)]
            + [str(handle) for handle in handles],
            env={**os.environ, **settings, "PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            pass_fds=handles,
            start_new_session=True,
        )
        _running.add(self)
        for pipe in theirs:
            pipe.close()

    def restart(self):
        """Ends the ranks. The next `run` starts new ones."""
        if self._launcher is None:
            return
        os.killpg(self._launcher.pid, signal.SIGKILL)
        self._launcher.wait()
        self._launcher = None
        _running.remove(self)
        for pipe in self._pipes:
            pipe.close()
        self._folder.cleanup()


def end_all():
    for ranks in list(_running):
        ranks.restart()


def _serve(folder, rank, size, pipe):
    import torch.distributed as dist

    dist.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=size, timeout=GROUP_TIMEOUT
    )
    while True:
        try:
            home, task = pipe.recv()
        except EOFError:
            return
        try:
            if home not in sys.path:
                sys.path.append(home)
            function, args, kwargs = pickle.loads(task)
            answer = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:  # pytest's own failures are not Exceptions.
            frames = traceback.format_exception(sys.exc_info()[1])
            report = "".join(frame for frame in frames if "/nn/modules/module.py" not in frame)
            answer = pickle.dumps((False, report))
        pipe.send_bytes(answer)


def _launch(folder, preload, *handles):
    gc.disable()
    for name in ["torch", "torch._dynamo", *filter(None, preload.split(","))]:
        importlib.import_module(name)
    gc.freeze()  # Or every collection on every rank would walk all that was imported.
    gc.enable()
    pipes = [Connection(int(handle)) for handle in handles]
    for rank, pipe in enumerate(pipes):
        if os.fork() == 0:
            for later in pipes[rank + 1 :]:
                later.close()
            _serve(folder, rank, len(pipes), pipe)
            os._exit(0)
        pipe.close()
    for _ in pipes:
        os.wait()


if __name__ == "__main__":
    _launch(*sys.argv[1:])
