"""Long-lived gloo ranks that run test functions, so that torch is imported once and not per test.

    def _on_each_rank(size):            # at module level, so that a rank can import it
        assert dist.get_world_size() == size

    def test_something(two_ranks):
        two_ranks.run(_on_each_rank, 2)

Arguments and results are pickled. After a failure the ranks may be out of step, so they are
replaced; `restart()` does the same for a test that breaks its group on purpose. That is quick,
since ranks are forked from a launcher that has made the imports.
"""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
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
        self._launcher = self._pipes = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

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
        if self._launcher is None or self._launcher.poll() is not None:
            self._start_launcher()
        if self._pipes is None:
            self._folder = tempfile.TemporaryDirectory(prefix="epweave-ranks-")
            self._pipes, theirs = zip(*(Pipe() for _ in range(self.size)), strict=True)
            handles = [pipe.fileno() for pipe in theirs]
            socket.send_fds(self._control, [os.fsencode(self._folder.name)], handles)
            for pipe in theirs:
                pipe.close()

    def _start_launcher(self):
        path = os.pathsep.join(filter(None, [*self._path, os.environ.get("PYTHONPATH")]))
        settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        self._control, theirs = socket.socketpair()
        with theirs:
            self._launcher = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno()), *self._preload],
                env={**os.environ, **settings, "PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        _running.add(self)

    def restart(self):
        """Ends the ranks. The next `run` starts new ones."""
        if self._pipes is not None:
            with contextlib.suppress(OSError, ValueError):  # The launcher has failed to import.
                os.killpg(int(self._control.recv(32)), signal.SIGKILL)
            for pipe in self._pipes:
                pipe.close()
            self._pipes = None
            self._folder.cleanup()

    def close(self):
        """Ends the launcher too."""
        self.restart()
        if self._launcher is not None:
            self._launcher.kill()
            self._launcher.wait()
            self._control.close()
            self._launcher = None
            _running.remove(self)


def running():
    return list(_running)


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


def _launch(handle, *preload):
    gc.disable()
    for name in ["torch", "torch._dynamo", *preload]:
        importlib.import_module(name)
    gc.freeze()  # Or every collection on every rank would walk all that was imported.
    gc.enable()
    control = socket.socket(fileno=int(handle))
    while (request := socket.recv_fds(control, 4096, 64))[0]:
        folder, pipes = os.fsdecode(request[0]), [Connection(each) for each in request[1]]
        with contextlib.suppress(ChildProcessError):
            os.wait()  # Only now, so that its number was not reused before it was killed.
        if os.fork() == 0:
            _lead(control, folder, pipes)
        for pipe in pipes:
            pipe.close()


def _lead(control, folder, pipes):
    """The ranks and their children are one process group, so that one signal ends them all."""
    os.setsid()
    control.send(str(os.getpid()).encode())
    control.close()
    for rank, pipe in enumerate(pipes):
        if os.fork() == 0:
            for later in pipes[rank + 1 :]:
                later.close()
            _serve(folder, rank, len(pipes), pipe)
            os._exit(0)
        pipe.close()
    for _ in pipes:
        os.wait()
    os._exit(0)


if __name__ == "__main__":
    _launch(*sys.argv[1:])
