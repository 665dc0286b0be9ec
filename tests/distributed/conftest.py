"""A test that takes `mesh` runs in two gloo ranks on loopback. All such tests share one pair.

Its other arguments must be parameters that pickle. Run as a script, this file is a rank.
"""

import functools
import multiprocessing.connection
import os
import runpy
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

TIMEOUT_SECONDS = 600


class Ranks:
    def __init__(self, folders):
        self.folders = folders
        self.processes = {}  # by the connection to each

    def start(self):
        folder = self.folders.mktemp("ranks")
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        for rank in range(2):
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                argv = [sys.executable, __file__, str(rank), str(theirs.fileno()), folder / "store"]
                self.processes[ours] = subprocess.Popen(argv, env=env, pass_fds=[theirs.fileno()])

    def stop(self):
        while self.processes:
            connection, process = self.processes.popitem()
            process.kill()
            process.wait()
            connection.close()

    def run(self, *request):
        if not self.processes:
            self.start()
        try:
            waiting = list(self.processes)
            for connection in waiting:
                connection.send(request)
            while waiting:
                ready = multiprocessing.connection.wait(waiting, TIMEOUT_SECONDS)
                assert ready, "a rank hangs"
                if failure := ready[0].recv():
                    pytest.fail(failure, pytrace=False)
                waiting.remove(ready[0])
        except BaseException:
            self.stop()  # The other rank may be waiting in a collective.
            raise


@pytest.fixture(scope="session")
def mesh(tmp_path_factory):
    ranks = Ranks(tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "mesh" not in pyfuncitem.funcargs:
        return None
    parameters = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    pyfuncitem.funcargs["mesh"].run(str(pyfuncitem.path), pyfuncitem.originalname, parameters)
    return True


def serve(rank, descriptor, store):
    import torch

    sys.path.insert(0, str(Path(__file__).parents[2]))  # As pytest does, for `benchmarks`.
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    connection = multiprocessing.connection.Connection(int(descriptor))
    load = functools.cache(runpy.run_path)
    while True:
        path, name, parameters = connection.recv()
        torch.manual_seed(0)
        try:
            load(path)[name](mesh=mesh, **parameters)
        except (Exception, pytest.fail.Exception):
            connection.send(f"on rank {rank}: {traceback.format_exc()}")
        else:
            connection.send(None)


if __name__ == "__main__":
    serve(*sys.argv[1:])
