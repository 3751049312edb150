import json
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from fastdet.models.model_file import read_notes
from fastdet.training.distributed import ProcessGroup
from fastdet.training.folder_lock import lock_folder
from python_tests.training import worker_script

ALONE = ProcessGroup(torch.device("cpu"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, squares, small):
    folder = tmp_path_factory.mktemp("group")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    settings = json.dumps(small | {"learning_rate": 0.01})
    command = [*torchrun, "--nproc-per-node=2", "-m", worker_script.__name__, squares, folder, settings]
    with lock_folder(folder / "tâken"):
        subprocess.run(command, check=True, timeout=600)
    return folder


@pytest.fixture
def reports(folder):
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


def test_two_processes_give_the_whole_batchs_gradients(reports):
    for case, expected in worker_script.gradients(ALONE).items():
        for report in reports:
            assert_close(report["gradients"][case], expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


def test_sharded_validation_gives_the_whole_splits_figures(reports, folder, squares):
    expected = worker_script.validations(ALONE, squares, folder / "run")
    assert expected[0][2] > 0
    for report in reports:
        assert_close(report["validations"], expected, rtol=1e-5, atol=0)


def test_the_group_writes_one_run_and_resumes_it(reports, folder):
    assert [report["ap"] for report in reports] == [read_notes(folder / "run")["ap"]] * 2
    assert len((folder / "run" / "log.csv").read_text().splitlines()) == 1 + 21
    assert (folder / "timed" / "model.safetensors").exists()


def test_a_folder_in_use_is_refused_by_every_process(reports):
    assert all("tâken is in use by another training" in report["refusal"] for report in reports)


def test_every_process_learns_of_every_bad_image(reports):
    assert [report["bad_images"] for report in reports] == [{0: "é", 1: "é.", 9: "both"}] * 2
