import io
import json
import subprocess
import sys
from dataclasses import fields

import pytest

import fastdet
from fastdet import training
from fastdet.cli import main
from fastdet.data import read_image
from fastdet.models import save_model
from python_tests.colour_detector import GREEN, RED, colour_detector, save, save_coco_split, save_video, scene

COMMANDS = ["demo", "check", "train", "eval", "predict", "export", "info"]


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a command line beside `run` and `data`, and gives its exit code, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    save_model(colour_detector(), tmp_path / "run/model.safetensors")
    save_coco_split(tmp_path / "data/train", 4)
    save_coco_split(tmp_path / "data/val", 2)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capfd.readouterr()

    return run


def test_help_loads_no_heavy_library():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "fastdet", "--help"], capture_output=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert done.returncode == 0
    assert all(command.encode() in done.stdout for command in COMMANDS)
    assert "typer" in loaded
    assert not loaded & {"torch", "numpy", "cv2", "matplotlib", "timm"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_an_example(cli, command):
    code, out, _ = cli(f"{command} --help")
    assert code == 0
    assert f"Example: fastdet {command}" in out


def test_version_and_info(cli):
    assert cli("--version") == (0, f"fastdet {fastdet.__version__}\n", "")
    backends = json.loads(cli("info --json")[1])["backends"]
    assert [name for name, problem in backends.items() if problem is None] == fastdet.available_backends()
    text = cli("info")[1]
    assert all(name in text and (problem or "available") in text for name, problem in backends.items())


def test_check_counts_and_draws(cli, tmp_path):
    code, out, _ = cli("check data --json --model yolov1 --grid-size 1 --samples plain.png")
    report = json.loads(out)
    assert (code, report["classes"], report["problems"]) == (0, ["Green", "Red"], [])
    assert (report["splits"]["train"]["images"], report["splits"]["train"]["boxes"]) == (4, 8)
    assert report["unrepresentable"] == {"model": "yolov1", "boxes": 4, "out_of": 8}

    code, out, _ = cli("check data --samples varied.png --augmentation ssd")
    assert code == 0
    assert "ssd300 cannot represent 0 of the 8" in out
    plain, varied = read_image(tmp_path / "plain.png"), read_image(tmp_path / "varied.png")
    assert (plain == RED).all(axis=2).mean() == pytest.approx(1 / 16, abs=0.02)
    assert (plain != varied).mean() > 0.1


def test_check_counts_a_box_too_small_for_any_prior(cli, tmp_path):
    file = tmp_path / "data/train/annotations.json"
    file.write_text(file.read_text().replace("[40, 0, 40, 20]", "[40, 0, 1, 1]"))
    assert json.loads(cli("check data --json")[1])["unrepresentable"]["boxes"] == 1


def test_check_fails_on_a_broken_set_and_still_prints_json(cli, tmp_path):
    (tmp_path / "data/train/1.png").write_text("broken")
    code, out, err = cli("check data --json")
    assert code == 1
    assert "1.png" in str(json.loads(out)["problems"])
    assert "cannot be trained on" in err


def test_train_has_an_option_for_every_setting(cli, monkeypatch):
    calls = []

    def interrupted(data, out, **settings):
        calls.append(settings)
        raise KeyboardInterrupt

    monkeypatch.setattr(training, "train", interrupted)
    assert cli("train data --out new --minutes 0.5 --no-average --no-pretrained --seed 0 --resume")[0] == 130
    assert calls == [{"minutes": 0.5, "average": False, "pretrained": False, "seed": 0, "resume": True}]
    text = cli("train --help")[1]
    assert all(f"--{setting.name.replace('_', '-')}" in text for setting in fields(training.Settings))


def test_train_and_eval_agree_on_the_score(cli):
    code, out, _ = cli("train data --out tuned --weights run --epochs 1 --learning-rate 0 --freeze 16 --workers 0")
    scores = json.loads(cli("eval tuned data --json")[1])
    assert code == 0
    assert f"AP {scores['ap']:.3f}, AP50 {scores['ap50']:.3f}" in out
    assert scores["ap50"] > 0


def test_eval_prints_json_or_a_table(cli, tmp_path):
    code, out, _ = cli("eval run data --json")
    scores = json.loads(out)
    assert (code, scores["split"], scores["images"]) == (0, "val", 2)
    assert [scores["ap"], scores["ap50"], scores["voc_map"]] == pytest.approx([0.5] * 3)
    assert "COCO protocol, 4 images" in cli("eval run data --split train --curves curves.png")[1]
    assert read_image(tmp_path / "curves.png").std() > 0


def test_predict_filters_by_score_and_says_when_the_cap_is_hit(cli, tmp_path):
    save(scene((0, 0, RED), (1, 1, GREEN), (2, 2, (153, 0, 0)), (3, 3, (102, 0, 0))), tmp_path / "a.png")
    for index, (options, count) in enumerate([("", 3), ("--min-score 0.7", 2), ("--max-detections 1", 1)]):
        code, _, err = cli(f"predict run a.png --out out{index} {options}")
        assert (code, len(json.loads((tmp_path / f"out{index}/detections.json").read_text()))) == (0, count)
        assert ("hit the cap" in err and "a.png" in err) == (count == 1)


def test_predict_reports_an_unreadable_image_does_the_rest_and_fails(cli, tmp_path):
    (tmp_path / "data/train/1.png").write_text("broken")
    code, _, err = cli("predict run data/train --out out")
    assert code == 1
    assert "data/train/1.png" in err
    written = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert written == ["0.png", "2.png", "3.png", "detections.json"]


def test_export_passes_its_options_on(cli):
    onnx = pytest.importorskip("onnx")
    assert cli("export run --out model.onnx --max-detections 7")[0] == 0
    assert onnx.load("model.onnx").graph.output[0].type.tensor_type.shape.dim[1].dim_value == 7


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check nowhere", "nowhere"),
        ("check data --samples data/val/0.png", "already exists"),
        ("train nowhere --out new", "nowhere"),
        ("train data --out new --epochs 1 --minutes 1", "not both"),
        ("eval nowhere data", "nowhere"),
        ("eval data data", "not a run"),
        ("eval cut.safetensors data", "truncated"),
        ("eval run data --split other", "other"),
        ("eval run data --curves run", "is a folder"),
        ("eval run data --coco-results data/val/annotations.json", "already exists"),
        ("predict run nothing.jpg --out out", "nothing.jpg"),
        ("predict run data --out out --min-score 50", "--min-score must be"),
        ("train data --out new --input-size 0", "--input-size must be"),
        ("train data --out new --no-progress --grid-size 4", "--grid-size: only for --model yolov1"),
        ("train data --out new --no-progress --input-size 32", "--input-size must be a side such as 512"),
        ("train data --out new --no-progress --shared-head", "--shared-head needs a timm backbone"),
        ("train data --out new --no-progress --weights run --grid-size 2", "has --grid-size 4, but --grid-size 2"),
        ("predict run data --out out --device abacus", "abacus"),
        ("predict run data --out cut.safetensors", "Cannot make the folder"),
        ("export run --out nowhere/model.onnx", "does not exist"),
        ("demo --out .", "already exists"),
    ],
)
def test_bad_input_gets_one_message(cli, tmp_path, line, message):
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "run/model.safetensors").read_bytes()[:-9])
    code, _, err = cli(line)
    assert (code, len(err.splitlines())) == (1, 1)
    assert err.startswith("Error: ")
    assert message in err


def test_names_that_the_terminal_cannot_show_are_spelled_out(cli, tmp_path, monkeypatch):
    file = tmp_path / "data/train/annotations.json"
    file.write_text(file.read_text().replace("Green", "\\u732b"))
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert cli("check data --model yolov1")[0] == 0
    assert b"\\u732b" in terminal.buffer.getvalue()


def test_predict_counts_frames_as_such_and_gives_the_best_score_if_none_passes(cli, tmp_path):
    save(scene((0, 0, (102, 0, 0))), tmp_path / "a.png")
    save_video([scene()] * 3, tmp_path / "clip.mp4")
    assert cli("predict run a.png clip.mp4 --out out --precision float32")[1].splitlines() == [
        "0 detections in 1 image and 3 frames of 1 file, listed in out/detections.json",
        "Nothing scored above --min-score 0.5. The best score was 0.4.",
    ]


def test_every_command_that_reads_data_takes_its_format(cli, tmp_path):
    for split, count in {"train": 3, "val": 1}.items():
        rows = "".join(f"{number}.png,0,0,20,20,Red\n" for number in range(count))
        (tmp_path / "data" / split / "boxes.csv").write_text(rows)
    code, checked, _ = cli("check data --format csv")
    totals = checked.split("\n\n")[2]
    assert (code, totals.splitlines()[0]) == (0, "Images: 6 found, 4 used")
    tiny = "--model yolov1 --backbone tiny --input-size 32 --grid-size 1 --epochs 1 --workers 0"
    code, _, progress = cli(f"train data --format csv --out new {tiny}")
    assert (code, totals in progress) == (0, True), progress
    # The COCO files come first, and have a class that this model lacks.
    assert (cli("eval new data")[0], cli("eval new data --format coco")[0]) == (0, 1)
    assert "has no COCO id" in cli("predict run data/val --out found --ids-from data --format csv")[2]
