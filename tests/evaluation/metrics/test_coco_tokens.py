import json

import pytest

from hf_multiloss.evaluation.metrics.coco_tokens import tokenize

# Expected values are the output of pycocoevalcap's Java tokeniser (Stanford CoreNLP 3.4.1).
JAVA_OUTPUT = [
    ("A dog, running; fast!", "a dog running fast"),
    ("a (red) [big] {toy} dog", "a -lrb- red -rrb- -lsb- big -rsb- -lcb- toy -rcb- dog"),
    ("\"Stop\" 'stop' “stop” «stop» ``stop''", "stop stop stop stop stop"),
    ("the dog\u2019s \u2018toy\u2019 isn\u2019t the dogs\u2019", "the dog 's toy is n't the dogs"),
    ("I'm sure they've won, DON'T you?", "i 'm sure they 've won do n't you"),
    ("can't won't cannot gonna shouldn't've", "ca n't wo n't can not gon na should n't 've"),
    ("o'clock ma'am rock'n'roll y'all '90s", "o'clock ma'am rock 'n' roll y' all '90s"),
    ("1,000 or 3.5 at 5:55, 1/2 of 10-20.", "1,000 or 3.5 at 5:55 1/2 of 10-20"),
    ("a 2.5-inch, 3.5mm, 5% and 1½ nail", "a 2.5-inch 3.5 mm 5 % and 1 1/2 nail"),
    ("$5.99 £5 €5 5¢ #1", "$ 5.99 # 5 $ 5 5 cents # 1"),
    ("Mr. Lee on 11th St. in the U.S. etc.", "mr. lee on 11th st. in the u.s. etc."),
    ("John F. Kennedy is No. 5, or no.", "john f. kennedy is no. 5 or no"),
    ("The letter A. The dog", "the letter a the dog"),
    ("a t-shirt - and/or a cap--no—yes... ok", "a t-shirt and/or a cap no yes ok"),
    ("AT&T salt &amp; pepper", "at&t salt & pepper"),
    ("a dog.The end,really!!", "a dog.the end really !!"),
    ("Über jalapeño's cafe\u0301, naïve.", "über jalapeño 's cafe\u0301 naïve"),
    ("собака, कुत्ता.", "собака कुत्ता"),
    ("a dog😀 so\u00adft", "a dog soft"),
    (" a dog.\nTwo\tcats ", "a dog two cats"),
    ("... , .", ""),
    ("", ""),
]


@pytest.mark.parametrize(("raw", "expected"), JAVA_OUTPUT)
def test_tokens_are_those_of_the_java_tokenizer(raw, expected):
    assert tokenize(raw) == expected.split()


@pytest.mark.parametrize("tokenized", [tokenized for _, tokenized in JAVA_OUTPUT])
def test_tokenized_text_is_left_alone(tokenized):
    assert tokenize(tokenized) == tokenized.split()


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r", "\u2028"])
def test_a_line_break_separates_words(line_break):
    assert tokenize(f"a dog,{line_break}two{line_break}cats") == ["a", "dog", "two", "cats"]


def test_raw_coco_references_give_their_published_tokens(shared):
    lines = (shared / "data/caption-metric-oracle/tokenizer_pairs.jsonl").read_text().splitlines()
    pairs = [json.loads(line) for line in lines]
    assert pairs
    assert [tokenize(pair["raw"]) for pair in pairs] == [pair["tokenized"].split() for pair in pairs]


def test_tokenized_coco_references_are_left_alone(shared):
    references = json.loads((shared / "data/caption-metric-oracle/references_tokenized.json").read_text())
    texts = [text for texts in references.values() for text in texts]
    assert texts
    for text in texts:
        # Java keeps the stop of "bat.,". Once the comma is gone, it reads as the end of any raw sentence.
        assert " ".join(tokenize(text)) in (text, text.removesuffix("."))
