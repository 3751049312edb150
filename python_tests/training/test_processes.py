"""Training as a process: the signals that stop it, and the workers that it starts."""

import json
import os
import signal
import subprocess
import sys

import pytest
from torch.testing import assert_close

from python_tests.training.small import STEPS_PER_EPOCH, tensors_of

# As in the manual, without a main guard. Like a scheduler, it signals its loader worker too.
SCRIPT = """
import json, multiprocessing, os, signal, sys
import fastdet
from fastdet.training import learner, loop

multiprocessing.set_start_method("forkserver")
step, loop.plot_curves = learner.Learner.step, lambda *_: None

def step_and_signal(self, batch, number, learning_rate):
    if number == 4:
        for process in [*multiprocessing.active_children(), multiprocessing.current_process()] * 2:
            os.kill(process.pid, signal.SIGTERM)
    return step(self, batch, number, learning_rate)

learner.Learner.step = step_and_signal
fastdet.train(*sys.argv[1:3], **json.loads(sys.argv[3]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a script needs a main guard")
def test_a_script_with_workers_runs_under_forkserver_and_saves_on_sigterm(train, squares, small, run, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", squares, run, json.dumps(small | {"epochs": 3, "workers": 1})]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert (done.returncode, "Traceback" in done.stderr) == (143, False)
    assert (run / "state.safetensors").exists()
    train(resume=True, workers=1)  # workers take threads from torch, and sums depend on those
    train(tmp_path / "unbroken", epochs=3, workers=1)
    assert_close(tensors_of(run), tensors_of(tmp_path / "unbroken"), rtol=0, atol=0)


# After an epoch's last step, the signal puts off its validation until the run is resumed.
@pytest.mark.parametrize("step", [1, STEPS_PER_EPOCH - 1, 2 * STEPS_PER_EPOCH - 1])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_termination_signal_saves_the_very_step(train, after_step, run, tmp_path, number, step, request):
    inherited = signal.signal(number, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(number, inherited))
    unbroken = train(tmp_path / "unbroken", epochs=2)
    after_step(lambda _, own: own == step and signal.raise_signal(number))
    with pytest.raises(SystemExit) as stop:
        train(epochs=2)
    assert (stop.value.code, signal.getsignal(number)) == (128 + number, signal.SIG_DFL)

    taken = []
    after_step(lambda _, own: taken.append(own))
    assert [row.val_loss for row in train(resume=True).history] == [row.val_loss for row in unbroken.history]
    assert taken == list(range(step + 1, 2 * STEPS_PER_EPOCH))
    assert_close(tensors_of(run), tensors_of(tmp_path / "unbroken"), rtol=0, atol=0)
