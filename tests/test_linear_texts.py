"""No text makes our handling of it slower than linear. These are so long that anything slower hangs."""

import random
import subprocess
import sys

from tests.distributed.launching import ROOT

# Letters, vowel signs and digits of each script.
SCRIPTS = [
    "aeo1",
    "éß\u0301",
    "жы",
    "عَ٣،",
    "אָ",
    "कि्३",
    "কি১",
    "கி",
    "กัเ๓",
    "ກັ",
    "ཀི",
    "ကိ",
    "កិ",
    "狗の。",
    "한",
    "🙂\u200d",
]
MARKS = " .,'\"-/:&#_[{\\"
KNOWN = ["แมวนั่ง", "কি১", '" a', " ' a", "a.", "1,", "a-", "'a' "]


def units(seed=0):
    """Each is repeated into a long text."""
    rng = random.Random(seed)
    for letters in SCRIPTS:
        yield letters
        yield "".join(rng.sample([*rng.choices(letters, k=2), *rng.choices(MARKS, k=rng.randint(1, 2))], 3))
    yield from KNOWN


def handle_all():
    from hf_multiloss.data.cells import answers_in, as_category, captions_in, objects_in
    from hf_multiloss.data.lengths import WITHOUT_A_MODEL
    from hf_multiloss.evaluation.metrics.coco_tokens import tokenize
    from hf_multiloss.evaluation.metrics.vqa import normalize
    from hf_multiloss.inference.joins import join_words

    quick = [answers_in, as_category, captions_in, objects_in, normalize, join_words]
    lengths = {tokenize: 80_000, lambda text: WITHOUT_A_MODEL.tokenize([text]): 300_000}
    for unit in units():
        for handle, length in (lengths | dict.fromkeys(quick, 300_000)).items():
            print(handle.__name__, ascii(unit), flush=True)
            handle("[" + unit * (length // len(unit)) + "é!")


def test_long_texts_of_many_scripts_are_handled():
    code = "from tests.test_linear_texts import handle_all; handle_all()"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, timeout=150, check=True
    )
    assert len(done.stdout.splitlines()) == 8 * (2 * len(SCRIPTS) + len(KNOWN))
