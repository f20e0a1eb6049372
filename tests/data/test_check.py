import subprocess
import sys

import pytest

from hf_multiloss.cli import main
from hf_multiloss.common.errors import InputError
from hf_multiloss.data.check import probe_images
from hf_multiloss.data.load import load_image_text
from hf_multiloss.experiment.data import load_splits
from hf_multiloss.experiment.demo.models import tiny_blip
from hf_multiloss.experiment.flags import parse_flags
from recipes import caption
from tests.data.reading import by_shade, picture, tar

IMAGES = {f"{shade}.png": picture(shade) for shade in range(6)} | {"cut.jpg": picture(9, "JPEG")[:-4]}
SOUND = "image,text,split\n0.png,a dog,train\n0.png,a cat,train\n1.png,a,train\n2.png,a dog,val\n"
LIMIT = 12


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    """A checkpoint that knows three words, and has no weights to load."""
    folder = tmp_path_factory.mktemp("model")
    model, processor = tiny_blip(["a", "dog", "cat"], 32)
    model.config.text_config.max_position_embeddings = LIMIT
    model.config.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.fixture
def flawed(make):
    rows = ["gone.png,a,train", "3.png,,train", "cut.jpg,a,train", f"1.png,{'a ' * 11},train", "4.png,a,b,c"]
    return make({**IMAGES, "m.csv": SOUND + "\n".join(rows)}, "")


FLAWS = (
    'row 6: no file "gone.png"',
    "row 7: empty caption",
    "row 8: ",
    "cut.jpg: the image cannot be read",
    "row 9: the text",
    f"has 13 tokens, but the model takes at most {LIMIT}",
    "row 10: more cells",
)


@pytest.fixture
def flags(tmp_path, weightless):
    return lambda source, *more: [
        f"--dataset_name={source}",
        f"--model_name_or_path={weightless}",
        f"--output_dir={tmp_path / 'out'}",
        *more,
    ]


def test_sound_data_passes_with_counts_and_notices(make, weightless, capsys):
    root = make({**IMAGES, "copy.png": picture(1), "m.csv": SOUND + "copy.png,a 狗 dog,test"}, "")
    main(["check", str(root), "--model", str(weightless)])
    shown = capsys.readouterr().out
    assert "train: 2 images, 3 captions\n  validation: 1 image, 1 caption\n" in shown
    assert 'train and test share 1 image, such as "copy.png"' in shown
    assert "Unknown tokens: 1 of 10 (10.00%). Training adds" in shown


def test_the_command_lists_every_kind_of_problem_at_once(flawed, weightless, capsys):
    with pytest.raises(SystemExit, match="has 5 problems"):
        main(["check", str(flawed), "--model", str(weightless)])
    shown = capsys.readouterr().out
    assert [flaw for flaw in FLAWS if flaw not in shown] == []


def test_the_command_needs_no_model_and_leaves_nothing_out(make, capsys):
    rows = [f"0.png,{'word ' * 511}", f"0.png,{'word ' * 510}", *(f"gone{n}.png,x" for n in range(30))]
    with pytest.raises(SystemExit, match="has 31 problems"):
        main(
            ["check", str(make({**IMAGES, "m.csv": "bild,text\n" + "\n".join(rows)})), "--image_column=bild"]
        )
    shown = capsys.readouterr().out
    assert "row 2: the text" in shown
    assert shown.count("no file") == 30


def test_a_recipe_lists_them_before_it_looks_for_weights(flawed, flags):
    with pytest.raises(SystemExit) as stop:
        caption.main(flags(flawed))
    assert [flaw for flaw in (*FLAWS, "--skip_bad_records") if flaw not in str(stop.value)] == []


def test_skipping_keeps_the_rest_and_counts(flawed, flags, capsys):
    data = load_splits(*parse_flags(flags(flawed, "--skip_bad_records")))
    assert by_shade(data) == {"train": {0: ["a dog", "a cat"], 1: ["a"]}, "validation": {2: ["a dog"]}}
    assert data["train"].column_names == ["image", "captions", "image_id"]
    assert "Skipped 3 bad rows, 1 unreadable image, 1 long text." in capsys.readouterr().out


def test_stored_images_are_checked_and_skipped_too(make, flags):
    samples = {"0.png": picture(0), "0.txt": "a\n" + "a " * 11, "1.jpg": IMAGES["cut.jpg"], "1.txt": "a"}
    root = make({"train.tar": tar(samples), "val.tar": tar({"2.png": picture(2), "2.txt": "dog"})}, "")
    data = load_splits(*parse_flags(flags(root, "--skip_bad_records")))
    assert by_shade(data) == {"train": {0: ["a"]}, "validation": {2: ["dog"]}}


def test_a_split_that_skipping_would_empty_stops_the_run(make, flags):
    root = make({**IMAGES, "m.csv": "image,text,split\n0.png,a,train\ncut.jpg,a,val"}, "")
    with pytest.raises(InputError, match="Nothing usable is left of validation"):
        load_splits(*parse_flags(flags(root, "--skip_bad_records")))


def test_the_prompt_and_the_best_answer_count_towards_the_limit(make, flags):
    rows = "".join(f"{shade}.png,{'a ' * 9},{'a ' * 9},dog cat\n" for shade in range(2))
    root = make({**IMAGES, "m.csv": "image,caption,question,answer\n" + rows}, "")
    load_splits(*parse_flags(flags(root, "--prompt=a")))
    with pytest.raises(InputError, match="has 11 tokens, but the model takes at most 10"):
        load_splits(*parse_flags(flags(root, "--prompt=a dog")))
    with pytest.raises(InputError, match="has 13 tokens"):
        load_splits(*parse_flags(flags(root), "vqa"))


def test_images_that_the_run_leaves_out_are_not_decoded(make, flags, monkeypatch):
    opened = []
    monkeypatch.setattr("hf_multiloss.data.check.open_image", lambda image, **_: opened.append(image))
    root = make({**IMAGES, "m.csv": SOUND + "3.png,a,test"}, "")
    data = load_splits(*parse_flags(flags(root, "--max_train_samples=1")))
    assert sorted(opened) == [data["train"][0]["image"], str(root / "2.png")]


def test_processes_share_the_images_between_them(make):
    data = load_image_text(make({**IMAGES, "m.csv": SOUND}, ""))
    assert [list(probe_images(data, process, 2)) for process in range(2)] == [["0.png", "2.png"], ["1.png"]]


def test_help_does_not_wait_for_torch():
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    code += "from hf_multiloss.cli import main; main(['check', '--help'])"
    shown = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert "--caption_column" in shown
    assert shown.endswith("False\n")


def test_the_check_shows_what_it_understood(make, capsys):
    main(["check", str(make({**IMAGES, "m.csv": SOUND + "3.png,a dog,train"}, ""))])

    shown = capsys.readouterr().out
    assert 'm.csv: a table with image: "image"; caption: "text"; split: "split"' in shown
    assert '0.png: "a dog", "a cat"\n  1.png: "a"\n  3.png: "a dog"' in shown
    assert 'train: 1 of the captions repeat another. "a dog" stands 2 times.' in shown


def test_it_says_once_that_the_images_are_elsewhere(make, capsys):
    with pytest.raises(SystemExit, match="has 1 problem"):
        main(["check", str(make({"m.csv": SOUND}, ""))])
    assert 'none of its 3 images, such as "0.png"' in capsys.readouterr().out
