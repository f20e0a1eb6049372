import pytest

from hf_multiloss.data.load import load_image_text
from tests.data.reading import read, refusal

TOKENS = "a.jpg#0\tA dog , running .\na.jpg#1\tShirt #1 of b.jpg#2\n\nb.jpg#0\tNA\n"
CAPTIONS = {"a.jpg": ["A dog , running .", "Shirt #1 of b.jpg#2"], "b.jpg": ["NA"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.filterwarnings("ignore:.*read as GB")
@pytest.mark.parametrize(
    ("content", "captions"), [(TOKENS, CAPTIONS), ("a.jpg#zhc#0 一只 狗。\r\n", {"a.jpg": ["一只 狗。"]})]
)
def test_token_lines_are_captions(make, content, captions, encoding):
    root = make({"Flickr8k.token.txt": content.encode(encoding)})
    assert read(root) == read(root / "Flickr8k.token.txt") == {"train": captions}


def test_lists_give_the_splits_and_what_they_omit_goes_to_train(make):
    files = {
        "Flickr8k.token.txt": TOKENS + "c.jpg#0\tx",
        "Flickr_8k.devImages.txt": "a.jpg\n",
        "Flickr_8k.testImages.txt": "b.jpg\nd.jpg\n",
    }
    root = make(
        {f"Flickr8k_text/{name}": text for name, text in files.items()}, [f"img/{n}.jpg" for n in "abc"]
    )
    with pytest.warns(UserWarning) as notices:
        assert read(root) == {
            "train": {"img/c.jpg": ["x"]},
            "validation": {"img/a.jpg": CAPTIONS["a.jpg"]},
            "test": {"img/b.jpg": ["NA"]},
        }
    unlisted, uncaptioned = (str(notice.message) for notice in notices)
    assert unlisted.endswith("go to train:\n  c.jpg")
    assert uncaptioned.endswith("are not used:\n  d.jpg")


def test_other_text_files_are_passed_over(make):
    others = {
        "README.txt": "Pets\nLines look like this:\na.jpg#0 a dog\nEnjoy.",
        "LICENCE.txt": "© me".encode("cp1252"),
        "empty.txt": "",
        "test.txt": "a.jpg",
        "val/captions.txt": "to do",
        "ExpertAnnotations.txt": "a.jpg\tb.jpg#2\t1\t1\t1",
    }
    assert "Add a metadata.csv" in refusal(make(others))
    assert read(make({"metadata.csv": "image,text\na.jpg,x"})) == {"train": {"a.jpg": ["x"]}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TOKENS + "b.jpg#1\t", 'row 5: empty caption for "b.jpg"'),
        (TOKENS + "b.jpg a dog", 'row 5: not like "name.jpg#0 caption"'),
        (TOKENS + "b.jpg.1#0\tx", 'row 5: no file "b.jpg.1"'),
        ("Pets", "its lines are not like"),
    ],
)
def test_a_mistake_is_refused_with_its_place_and_cause(make, content, cause):
    assert cause in refusal(make({"m.txt": content}) / "m.txt")


def test_the_published_stray_rows_load_with_a_notice(shared):
    with pytest.warns(UserWarning, match=r'left out 5 row\(s\) for "2258277193_586949ec62\.jpg\.1"'):
        captions = read(shared / "data/formats/flickr8k_token")["train"]
    assert list(map(len, captions.values())) == [5] * 8


def test_quotes_in_flickr30k_are_text(make):
    content = (
        'image_name| comment_number| comment\na.jpg| 0| " Stop " , says a sign\nb.jpg| 0| " Go\nb.jpg| 1| x'
    )
    assert read(make({"results.csv": content})) == {
        "train": {"a.jpg": ['" Stop " , says a sign'], "b.jpg": ['" Go', "x"]}
    }


@pytest.mark.parametrize("separator", ["| ", ";"])
def test_the_malformed_row_of_flickr30k_is_mended_in_any_saved_form(make, separator):
    content = "image_name| comment_number| comment\na.jpg| 4   A dog runs across the grass ."
    with pytest.warns(UserWarning, match="row 2: mended"):
        captions = read(make({"results.csv": content.replace("| ", separator)}))
    assert captions == {"train": {"a.jpg": ["A dog runs across the grass ."]}}


def test_the_malformed_row_of_flickr30k_loads_with_a_notice(shared):
    with pytest.warns(UserWarning, match="row 46: mended"):
        captions = read(shared / "data/formats/flickr30k_results")["train"]
    assert list(map(len, captions.values())) == [5] * 9
    assert captions["flickr30k_images/2199200615.jpg"][-1] == "A dog runs across the grass ."


@pytest.mark.parametrize("name", ["Flickr8k.token.txt", "flickr8kzhc.caption.txt"])
def test_flickr8k_has_two_caption_files(shared, name):
    root = (shared / "data/flickr8k").resolve()
    assert f"  {root / name}\n" in refusal(root)
    data = load_image_text(root / name)
    assert data.num_rows == {"train": 1000, "validation": 150, "test": 200}
    assert {len(captions) for records in data.values() for captions in records["captions"]} == {5}
