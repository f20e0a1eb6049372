"""The README and the docs agree with the product."""

import io
import re
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

import pytest
from transformers import BlipForConditionalGeneration

from hf_multiloss import cli
from hf_multiloss.experiment.demo.scenes import write_scenes
from recipes import ablation, bootstrap, caption
from tests.benchmarks import audit, growth, speed
from tests.benchmarks import bootstrap as noisy_runs
from tests.tiny import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Of `accelerate launch`, `hf`, `pip` and `pytest`.
OTHER_PROGRAMS = {"--dist", "--include", "--exclude", "--config_file", "--num_processes", "--no-deps"}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def flags_of(main, *command):
    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        main([*command, "--help"])
    # Only where argparse lists an option, not where a help text mentions one.
    return flags_in(" ".join(re.findall(r"^  (-\S.*?)(?:  |$)", text.getvalue(), re.MULTILINE)))


@pytest.fixture(scope="module")
def known_flags():
    commands = [
        (cli.main, name)
        for name in ("predict", "check", "audit", "report", "convert", "evaluate", "mix", "push")
    ]
    commands += [
        (module.main,) for module in (caption, ablation, bootstrap, speed, growth, audit, noisy_runs)
    ]
    return OTHER_PROGRAMS.union(
        flags_of(caption.main, "--help_all"), {"--help_all"}, *(flags_of(*command) for command in commands)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_documented_flag_exists(page, known_flags):
    assert flags_in(page.read_text()) - known_flags == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_page_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]


def test_the_readmes_python_example_runs(tmp_path, monkeypatch):
    [example] = re.findall(r"^```python\n(.*?)^```$", PAGES[0].read_text(), re.DOTALL | re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    write_scenes(Path("my-photos"), {"train": 9})
    for part in tiny():
        part.save_pretrained(caption.DEFAULT_MODEL)  # a folder is found before a Hub name

    exec(example, {})

    trained, start = map(
        BlipForConditionalGeneration.from_pretrained, ("my-captioner", caption.DEFAULT_MODEL)
    )
    assert not trained.get_input_embeddings().weight.equal(start.get_input_embeddings().weight)


def test_the_gpu_benchmarks_import_only_torch_transformers_and_accelerate():
    absent = [
        "PIL",
        "chardet",
        "datasets",
        "deepspeed",
        "evaluate",
        "matplotlib",
        "peft",
        "pyarrow",
        "pytest",
    ]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); "
    code += "from tests.benchmarks import search, speed, steps"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
