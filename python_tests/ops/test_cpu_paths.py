"""The CPU kernels' shortcuts, on inputs that are large or awkward enough to take them, and their use of threads."""

import multiprocessing
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torchvision.ops import nms as torchvision_nms

import fastdet
from fastdet import _native
from fastdet.models.priors import PriorLayout
from python_tests.ops.support import (
    INF,
    NAN,
    BackendOps,
    assert_same,
    clustered_boxes,
    random_boxes,
    random_truths,
    reference,
    ssd_case,
    with_gradients,
    yolo_case,
)

cpu = BackendOps("cpu")
COUNT = 3000  # enough for nms to leave sweeping for its grid


def on_every_instruction_set(function):
    results = []
    for name in reversed(_native.instruction_sets()):  # ends on the default
        _native.use_instruction_set(name)
        results.append(function())
    return results


def assert_always(function, wanted):
    for got in on_every_instruction_set(function):
        assert_same(got, wanted)


def jittered(centres, sizes):
    """Two overlapping boxes for each object."""
    boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1).repeat(2, 1)
    return boxes + 0.15 * torch.randn_like(boxes) * sizes.repeat(2, 2)


def pairs(spread=1.0, octaves=0, shape=(1, 1)):
    sizes = 2 ** (-octaves * torch.rand(COUNT // 2, 2)) * torch.tensor(shape) / 50
    return jittered(spread * torch.rand(COUNT // 2, 2), sizes)


def with_rows(boxes, rows):
    boxes[:: COUNT // 100] = torch.tensor(rows).repeat(100 // len(rows), 1)
    return boxes


SCENES = {
    "sizes over 24 octaves": lambda: pairs(spread=0.05, octaves=24),
    "crossing strips": lambda: torch.cat([pairs(shape=(50, 0.1))[::2], pairs(shape=(0.1, 50))[::2]]),
    "nested boxes": lambda: jittered(torch.zeros(COUNT // 2, 2), 2 ** (20 * torch.rand(COUNT // 2, 2))),
    "far-apart crowds": lambda: pairs() + torch.tensor([-3000.0, 0, 5000])[torch.arange(COUNT) % 3, None],
    "coarse coordinates": lambda: pairs(spread=4) * 100 + 2**23,
    "areas that underflow": lambda: pairs(octaves=3) * 1e-20,
    "areas that overflow": lambda: pairs(octaves=3) * 1e21,
    "outliers": lambda: with_rows(pairs(), [[1e18, 1e18, 1.1e18, 1.1e18], [-1e19, -1e3, 1e19, 1e3]]),
    "empty and inverted boxes": lambda: with_rows(pairs(), [[0.5, 0.5, 0.5, 0.5], [0.6, 0.1, 0.4, 0.9]]),
}


@pytest.mark.parametrize("threshold", [0, 0.002, 0.3, 0.7])
@pytest.mark.parametrize("scene", SCENES)
def test_the_nms_grid_misses_no_pair(scene, threshold):
    boxes, scores = SCENES[scene](), torch.rand(COUNT)
    # The greedy rule on the whole IoU matrix, which the suite shows to be exact.
    beats = (cpu.box_iou(boxes, boxes) > threshold).numpy()
    struck, wanted = beats[0] & False, []
    for row in scores.argsort(descending=True, stable=True).tolist():
        if not struck[row]:
            wanted.append(row)
            struck |= beats[row]
    assert_always(lambda: cpu.nms(boxes, scores, threshold), torch.tensor(wanted))


@pytest.mark.parametrize("threshold", [0.002, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("edge", range(4))
def test_the_nms_grid_reaches_the_farthest_centre_that_it_can_suppress(dtype, edge, threshold):
    """That belongs to the winner stretched past one edge, until their IoU is barely above the threshold."""
    low = (torch.cartesian_prod(torch.arange(50), torch.arange(50)) + torch.rand(2500, 2, dtype=dtype) / 2 - 25) * 5
    winners = torch.cat([low, low + threshold], dim=1)
    stretched = winners.clone()
    stretched[:, edge] += (1 if edge >= 2 else -1) * (1 - threshold) * 0.99
    scores = torch.linspace(1, 0, 5000, dtype=dtype)
    assert_always(lambda: cpu.nms(torch.cat([winners, stretched]), scores, threshold), torch.arange(2500))


@pytest.mark.parametrize("count", [13, 300, 70_000])
def test_scores_that_differ_only_in_their_last_bits_are_sorted(dtype, count):
    scores = 1 + torch.randint(count // 2, (count,)).to(dtype) * torch.finfo(dtype).eps
    scores[:4] = torch.tensor([INF, -INF, 1e-30, -1])
    assert_always(lambda: cpu.nms(torch.zeros(count, 4), scores, 0.5), scores.argsort(descending=True, stable=True))


@pytest.mark.parametrize("step", [1, 10**6, -(2**58)])
def test_groups_large_enough_for_threads_and_the_grid(step):
    boxes, scores, groups = (
        clustered_boxes(9000, 4000, largest=0.02),
        torch.randperm(9000) / 9000,
        torch.arange(9000) % 3,
    )
    kept = torch.cat([group + 3 * torchvision_nms(boxes[group::3], scores[group::3], 0.5) for group in range(3)])
    assert_always(
        lambda: cpu.batched_nms(boxes, scores, groups * step, 0.5), kept[scores[kept].argsort(descending=True)]
    )


@pytest.mark.parametrize("levels", [1, 7, 10**6])
@pytest.mark.parametrize("options", [{}, {"top_k": 700}, {"class_agnostic": True, "max_detections": 30}], ids=str)
def test_detection_goes_through_every_band(levels, options):
    """So few boxes survive that the image never fills, however many scores tie at the edges of the bands."""
    boxes, scores = clustered_boxes(1500, 5)[None], (torch.rand(1, 1500, 2) * levels).ceil() / levels
    assert_always(
        lambda: cpu.multiclass_nms(boxes, scores, **options), reference.multiclass_nms(boxes, scores, **options)
    )


@pytest.mark.parametrize("threshold", [1e-38, 1e-20, 0.01, 0.999])
def test_the_screen_on_logits_drops_no_score_near_the_threshold(threshold):
    offsets, _, priors, *_ = ssd_case(1, 400, 1, 1)
    leads = torch.logit(torch.tensor(threshold, dtype=torch.float64)).float() + torch.linspace(-2e-3, 2e-3, 400)
    logits = torch.stack([torch.zeros(400), leads], dim=1)[None]

    def scores(score_threshold):
        found = cpu.ssd_detect(
            offsets, logits, priors, score_threshold=score_threshold, iou_threshold=1, max_detections=400
        )
        return found.to_dicts()[0]["scores"]

    unscreened = scores(-1.0)
    assert 100 < (unscreened > threshold).sum() < 300
    assert_always(lambda: scores(threshold), unscreened[unscreened > threshold])


@pytest.mark.parametrize("threshold", [0, 0.05, 0.5, 1])
@pytest.mark.parametrize("spread", [1, 0.02, 0], ids=["apart", "alike", "identical"])
def test_pruned_matching_on_the_priors_of_ssd(threshold, spread):
    priors = PriorLayout().generate()
    priors[::500, 2], priors[7] = 0, NAN
    boxes, labels = random_truths(2, 20, classes=3)
    boxes = boxes[:, :1].lerp(boxes, spread)
    wanted = reference.match_priors(priors, boxes, labels, threshold)
    assert_always(lambda: cpu.match_priors(priors, boxes, labels, threshold), wanted)


@pytest.mark.parametrize(("lead", "spread"), [(0, 0.02), (0, 3), (9, 0.3), (-40, 0.1)])
def test_the_rough_loss_never_changes_which_negatives_are_mined(lead, spread):
    offsets, logits, *others = ssd_case(2, 2000, 8, 20, torch.float64)
    logits *= spread
    logits[..., 0] += lead
    wanted = with_gradients(reference.multibox_loss, (offsets, logits), *others)
    for got in on_every_instruction_set(lambda: with_gradients(cpu.multibox_loss, (offsets, logits), *others)):
        assert torch.equal(got[1][1] != 0, wanted[1][1] != 0)
        torch.testing.assert_close(got, wanted)


def units_in_the_last_place(got, exact):
    return float(((got - exact) / exact).abs().max()) / torch.finfo(got.dtype).eps


def test_exp_and_log_are_accurate_over_their_range(dtype):
    """With these priors and variances, a decoded x2 is exp(w), and an encoded w is log(x2)."""
    powers = torch.linspace(-85, 4, 50_001, dtype=dtype)
    boxes = torch.zeros(len(powers), 4, dtype=dtype)
    priors = boxes + torch.tensor([0, 0, 1, 1])
    boxes[:, 2] = powers
    assert units_in_the_last_place(cpu.decode_boxes(boxes, 2 * priors, (1, 1))[:, 2], powers.double().exp()) < 2
    boxes[:, 2] = torch.cat([powers[::2].exp(), (-powers[1::2]).exp()])
    assert units_in_the_last_place(cpu.encode_boxes(boxes, priors, (1, 1))[:, 2], boxes[:, 2].double().log()) < 2


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_is_read_exactly(half):
    scores = torch.arange(-(2**15), 2**15).to(torch.int16).view(half).view(1, -1, 32)
    wanted = scores[scores > -INF].float().sort(descending=True).values
    options = {"score_threshold": -INF, "max_detections": len(wanted)}
    assert_always(lambda: cpu.multiclass_nms(torch.zeros(1, 2048, 4), scores, **options).scores[0], wanted)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e8])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_half_gradients_are_rounded_as_torch_rounds(half, scale):
    offsets, logits, *others = ssd_case(2, 500, 20, 20)

    def gradient(dtype):
        leaf = logits.to(half).to(dtype).requires_grad_()
        return torch.autograd.grad(scale * cpu.multibox_loss(offsets.to(dtype), leaf, *others).confidence, leaf)[0]

    assert_always(lambda: gradient(half), gradient(torch.float32).to(half))


@pytest.fixture(scope="module")
def everything():
    """A function that calls each operator on enough to split among threads."""
    torch.manual_seed(0)
    offsets, logits, priors, boxes, labels = ssd_case(5, 8000, 20, 20)
    predictions, targets = yolo_case(70, 7, 2, 20)
    crowd, groups = random_boxes(8000, largest=0.05), torch.randint(9, (8000,))
    return lambda: [
        cpu.box_iou(crowd, boxes[0]),
        cpu.encode_boxes(cpu.decode_boxes(offsets, priors), priors),
        cpu.batched_nms(crowd, logits[0, :, 0], groups, 0.3),
        cpu.match_priors(priors, boxes, labels),
        cpu.mine_hard_negatives(logits[..., 0], logits[..., 1] > 4),
        with_gradients(cpu.multibox_loss, (offsets, logits), priors, boxes, labels),
        cpu.ssd_detect(offsets, logits, priors),
        cpu.ssd_detect(offsets[:1], logits[:1], priors),
        with_gradients(cpu.yolo_loss, (predictions,), targets, 20),
        cpu.yolo_detect(predictions, 20),
    ]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_no_bit_depends_on_the_instruction_set_or_thread_count(everything, threads):
    threads(1)
    wanted = everything()
    for count in (2, 3):
        threads(count)
        assert_always(everything, wanted)


def test_python_threads_do_not_disturb_one_another(everything):
    wanted = everything()
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda _: everything(), range(8)):
            assert_same(got, wanted)


def _check_iou(boxes, wanted):
    assert (fastdet.ops.box_iou(boxes, boxes).numpy() == wanted).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(threads):
    threads(2)
    boxes = random_boxes(1000)
    child = multiprocessing.get_context("fork").Process(
        target=_check_iou, args=(boxes, cpu.box_iou(boxes, boxes).numpy())
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_an_unknown_instruction_set_is_refused():
    assert _native.instruction_sets()[-1] == "baseline"
    with pytest.raises(ValueError, match=r"one of .*baseline on this machine, got 'mmx'"):
        _native.use_instruction_set("mmx")


def test_the_build_notices_a_symbol_that_leaks(tmp_path):
    script = Path(__file__).parents[2] / "csrc" / "cpu" / "check_symbols.cmake"

    def check(namespace):
        source = f"namespace {namespace} {{ inline int shared() {{ return 1; }} }} auto use = {namespace}::shared;"
        subprocess.run(["c++", "-xc++", "-c", "-", "-o", tmp_path / "one.o"], input=source, text=True, check=True)
        command = ["cmake", "-DNM=nm", "-DSET=avx2", f"-DOBJECTS={tmp_path / 'one.o'}", "-P", script]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert check("fastdet::avx2").returncode == 0
    assert "6shared" in check("fastdet").stderr
