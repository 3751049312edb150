import errno
import fcntl
import json
import os
import signal
import subprocess
import sys

import pytest

from fastdet.errors import FastdetError
from python_tests.training.small import STEPS_PER_EPOCH, contents

# Waits in its second epoch, with its loader workers stopped so that they outlive it.
WAITING_RUN = """
import json, multiprocessing, os, signal, sys
import fastdet
from fastdet.training import loop

def wait(self):
    workers = [worker.pid for worker in multiprocessing.active_children()]
    for worker in workers:
        os.kill(worker, signal.SIGSTOP)
    print(json.dumps(workers), flush=True)
    sys.stdin.read()

seed_step = loop.Loop._seed_step
loop.Loop._seed_step = lambda self: wait(self) if self._at.history else seed_step(self)
fastdet.train(*sys.argv[1:3], **json.loads(sys.argv[3]))
"""


def test_a_folder_is_locked_while_its_process_lives_and_no_longer(train, after_step, squares, small, run, tmp_path):
    (tmp_path / "link").symlink_to(run)
    command = [sys.executable, "-c", WAITING_RUN, squares, run, json.dumps(small | {"epochs": 2, "workers": 1})]
    # In a session of its own, or the system would hang up on its stopped orphans.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as first:
        try:
            workers = json.loads(first.stdout.readline())
            before = contents(run)
            for out, settings in [(run, {}), (run, {"resume": True}), (tmp_path / "link", {"overwrite": True})]:
                with pytest.raises(FastdetError, match="in use by another training"):
                    train(out, **settings)
            assert contents(run) == before

            first.kill()
            first.wait()
            taken = []
            after_step(lambda _, number: taken.append(number))
            train(resume=True)
            assert taken[0] == STEPS_PER_EPOCH
            os.kill(workers[0], 0)  # raises unless the orphan was there all along
        finally:
            os.killpg(first.pid, signal.SIGKILL)
    assert list(run.glob(".*")) == []


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_can_train(train, run, monkeypatch, capsys, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    run.mkdir()
    (run / ".fastdet.lock").touch()  # of a killed run
    assert train(epochs=1, progress=True).model_path.exists()
    assert "has no locks" in capsys.readouterr().err
    assert list(run.glob(".*")) == []
