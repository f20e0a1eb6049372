import random
import warnings

import pytest

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.formats.text import decode
from tests.data.reading import read, refusal

CHINESE = ["一只狗在草地上奔跑", "两个孩子在海边玩耍", "穿红衣服的女人骑着自行车", "男人站在山顶上"]
WESTERN = ["Un garçon près de la rivière", "Ein Mädchen läuft über die Straße", "a “café” for 5 €"]


def table(captions):
    return "file_name,text\n" + "".join(f"a.jpg,{caption}\n" for caption in captions)


@pytest.mark.parametrize(("encoding", "texts"), [("gbk", CHINESE), ("cp1252", WESTERN)])
def test_a_code_page_gives_the_clean_records_and_shows_a_sample(make, encoding, texts):
    for seed in range(20):
        captions = random.Random(seed).choices(texts, k=seed % 5 + 1)
        with pytest.warns(UserWarning, match=f'm.csv: read as .*If ".*{captions[0][-2:]}" looks garbled'):
            assert read(make({"m.csv": table(captions).encode(encoding)})) == {"train": {"a.jpg": captions}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (table(["Собака бежит по траве"]).encode("cp1251"), "Save it as UTF-8"),
        (table(CHINESE).encode() + b"a.jpg,caf\xe9\n", "mixed encodings"),
        (table(CHINESE).encode()[:-2], "cut off in the middle of a character"),
        (table(CHINESE).encode("utf-16")[:-1], "cut off in the middle of a character"),
    ],
    ids=["Russian", "mixed", "cut UTF-8", "cut UTF-16"],
)
def test_what_a_guess_could_garble_is_refused(make, content, cause):
    assert cause in refusal(make({"m.csv": content}))


@pytest.mark.filterwarnings("error")
def test_unicode_is_never_misread():
    for seed in range(500):
        rng = random.Random(seed)
        start = rng.choice([0x20, 0xA0, 0x400, 0x4E00, 0xAC00, 0x1F400])
        text = table(chr(start + rng.randrange(90)) * rng.randint(1, 3) for _ in range(rng.randint(1, 30)))
        assert decode(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])), "m.csv") == text, seed


def test_a_first_foreign_word_far_down_is_read_in_utf8_and_in_a_code_page():
    text = table(["a dog"] * 200_000 + CHINESE)
    assert decode(text.encode(), "m.csv") == text
    with pytest.warns(UserWarning, match="looks garbled"):
        assert decode(text.encode("gbk"), "m.csv") == text


def test_utf8_with_rows_pasted_in_from_a_western_code_page_is_refused():
    for seed in range(100):
        rng = random.Random(seed)
        rows = [
            table(rng.choices(WESTERN, k=rng.randint(1, 40))).encode(page) for page in ("utf-8", "cp1252")
        ]
        with pytest.raises(InputError, match=r"m\.csv: "):
            decode(b"".join(rng.sample(rows, 2)), "m.csv")


def test_real_chinese_captions_survive_gbk(shared):
    lines = (shared / "data/flickr8k/flickr8kzhc.caption.txt").read_text("utf-8").splitlines()
    captions = [line.partition(" ")[2] for line in lines]
    with warnings.catch_warnings(action="ignore"):
        for seed in range(200):
            text = table(random.Random(seed).sample(captions, seed % 10 + 1))
            assert decode(text.encode("gbk"), "m.csv") == text, seed
