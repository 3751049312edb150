"""The benchmarks cover every operator, and time what they say. Nothing is timed here."""

import json
import shutil
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import fastdet
from benchmarks import report, spot_checks
from benchmarks.hosts.clock import StepClock
from benchmarks.hosts.steps import peak_tensor_bytes, take_turns
from benchmarks.ops import all_benchmarks, all_cases
from benchmarks.ops.rotated import rotated_nms_inputs
from benchmarks.ops.suppression import batched_nms_inputs, nms_inputs
from benchmarks.test_operators import UNRIVALLED
from python_tests.ops.specs import operators


def test_every_operator_has_a_headline_case_and_one_for_its_layouts():
    assert set(operators()) - {benchmark.operator for benchmark in all_benchmarks() if benchmark.headline} == set()
    assert set(operators()) - {benchmark.operator for benchmark in all_benchmarks() if benchmark.typical} == set()


@pytest.mark.parametrize("section", ["headline", "sweep", "memory", "gpu_headline", "gpu_others"])
def test_no_row_overwrites_another(section):
    assert [name for name, count in Counter(case.name for case in all_cases(section)).items() if count > 1] == []


def test_channels_first_inputs_are_views_of_one_output():
    cases = {case.name: case for case in all_cases("sweep")}
    boxes, scores = cases["multiclass_nms: 2 x 8,400 x 80, channels-first"].arguments()
    assert boxes.stride() == scores.stride() == (85 * 8400, 1, 8400)
    wanted = cases["multiclass_nms: 2 x 8,400 x 80, contiguous"].arguments()
    torch.testing.assert_close((boxes, scores), wanted, rtol=0, atol=0)


def test_the_step_clock_charges_both_passes_of_each_part(monkeypatch):
    now = [0]
    monkeypatch.setattr("benchmarks.hosts.clock.time", SimpleNamespace(perf_counter=lambda: now[0]))

    def work(value, forward, backward):
        def spend(ticks, *_):
            now[0] += ticks

        spend(forward)
        result = 2 * value
        result.grad_fn.register_hook(partial(spend, backward))
        return result

    # As in Faster R-CNN, box work lies between two parts of the network.
    first, second = torch.nn.Identity(), torch.nn.Identity()
    first.forward = second.forward = lambda value: work(value, 1000, 2000)
    with StepClock([first, second]).running() as clock:
        proposals = work(first(torch.ones((), requires_grad=True)), 1, 2)
        loss = work(second(proposals), 10, 20) + work(proposals, 100, 200)
        clock.switch("network", loss)
        loss.backward()
    assert clock.seconds == {"network": 6000, "boxes": 333}


def test_a_case_without_a_rival_has_a_spot_check():
    assert [case.name for case in UNRIVALLED if not case.benchmark.spot_check] == []


@pytest.mark.parametrize(
    ("operator", "generate"),
    [("nms", nms_inputs), ("nms", rotated_nms_inputs), ("batched_nms", partial(batched_nms_inputs, classes=3))],
)
def test_the_greedy_spot_check_notices_too_few_boxes_and_too_many(operator, generate):
    arguments = generate(40)
    kept = getattr(fastdet.ops, operator)(*arguments)
    spot_checks.greedy(kept, *arguments)
    for wrong in (kept[:-1], arguments[1].argsort(descending=True)):
        with pytest.raises(AssertionError):
            spot_checks.greedy(wrong, *arguments)


def test_the_soft_spot_check_notices_another_decay_and_a_lost_box():
    boxes, scores, _ = nms_inputs(40)
    kept, decayed = fastdet.ops.soft_nms(boxes, scores)
    spot_checks.gaussian_decay((kept, decayed), boxes, scores, "gaussian")
    for wrong in (fastdet.ops.soft_nms(boxes, scores, sigma=0.45), (kept[:-1], decayed[:-1])):
        with pytest.raises(AssertionError):
            spot_checks.gaussian_decay(wrong, boxes, scores, "gaussian")


def test_the_peak_counts_the_tensors_that_are_held_at_once():
    with peak_tensor_bytes(figures := {}):
        held = torch.empty(1000)
        torch.empty(3000)
        torch.empty(2000)
    assert figures == {"bytes": held.nbytes + 4 * 3000}


def test_twins_that_disagree_keep_their_figures_and_are_reported():
    def step(model, is_first):
        return {"seconds": model + is_first}, model

    figures, problem = take_turns(step, {"plain": 5, "accelerated": 3}, 2, torch.testing.assert_close)
    assert figures == {"plain seconds": 5, "accelerated seconds": 3}
    assert "AssertionError" in problem


def reported(results, folder, monkeypatch):
    shutil.copy(report.DOCS / "performance.md", folder)
    (folder / "cpu.json").write_text(json.dumps(results))
    monkeypatch.setattr(report, "DOCS", folder)
    monkeypatch.setattr(report, "RESULTS", folder)
    report.main()
    return (folder / "performance.md").read_text(), (folder / "speed.svg").read_text()


def test_the_report_of_a_broken_run_shows_every_loss_and_failure(tmp_path, monkeypatch):
    results = {
        "setting": json.loads((report.RESULTS / "cpu.json").read_text())["setting"],
        "headline": {
            "nms: 100 boxes": {"fastdet": 0.002, "torchvision": 0.008, "compiled reference": 0.001},
            "nms: 1,000 clustered": {"fastdet": 0.001},
        },
        "sweep": {"nms: 1 boxes": {"baseline": 0.001}},
        "host training": {"SSD300, crowded": {"accelerated seconds": 1}},
        "models": {"train: vgg16": {"fastdet": 5}},
        "failed": {"nms: 1,000 clustered": {"torchvision": 1}},
    }
    page, chart = reported(results, tmp_path, monkeypatch)
    assert "| `nms`, 100 boxes | 2 | compiled reference 1 | 0.5x |  | torchvision 8 |" in page
    assert "0.5x compiled reference" in chart
    assert "- `nms`, 1,000 clustered: torchvision" in page


def test_the_report_sets_prediction_against_the_faster_runtime():
    speeds = {"fastdet": 45, "fastdet ONNX": 40, "ONNX Runtime": 50, "OpenVINO": 30}
    speeds |= {"fastdet int8": 100, "ONNX Runtime int8": 110, "OpenVINO int8": 200}
    results = {"deployment": {"vgg16": speeds}}
    assert "| vgg16 | 45 | 40 | 50 | 30 | 0.90x |" in report.deployment(results)
    assert "| vgg16 | 100 | 110 | 200 | 0.50x | 2.50x |" in report.int8(results)


def test_the_report_names_the_hosts_that_gain_little():
    def row(plain, accelerated):
        figures = {"plain seconds": plain, "accelerated seconds": accelerated}
        figures |= {"plain box seconds": plain - 0.99, "accelerated box seconds": 0.01}
        return figures | {"plain bytes": 3e8, "accelerated bytes": 2e8}

    rows = {"ordinary": row(1.02, 1), "crowded": row(2, 1)}
    text = report.host_training({"host training": rows})
    assert "| crowded | 2,000 | 1,000 | 2.00x | 1,010 (50.5%) | 10 (1.0%) | 300 | 200 |" in text
    assert text.endswith("in 1 of these 2 jobs**: ordinary.")
    assert "| ordinary | 1,020 | 1,000 | 1.02x |" in report.host_validation({"host validation": rows})
