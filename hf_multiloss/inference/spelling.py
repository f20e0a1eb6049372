"""The case, spaces and marks that a WordPiece tokenizer drops, learned from the training captions.

Each word has a gap before it and a shape. Both are looked up by ever wider contexts, the widest being the
whole caption, and a context is kept only where the narrower ones would be wrong. The table holds hashes of
the contexts, from which a word list would recover names. So it goes to no public repository.
"""

import json
import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.keys import stable_key
from hf_multiloss.data.batches.ids import CUT, CUT_LENGTH, with_long_words_cut
from hf_multiloss.inference.joins import join_words

MOST_CAPTIONS = 50_000
CONTINUES = "##"
AS_IT_IS, CAPITALISED, IN_CAPITALS = "", "Title", "UPPER"

Table = Mapping[str, str]  # for each gap or shape, the hashes of its contexts


class Place(NamedTuple):
    """A word among its neighbours. An empty one ends the caption, for what is dropped there."""

    before: str
    word: str
    after: str
    whole: tuple[int, int]  # the caption's key, and the word's number in it

    @property
    def opens(self) -> bool:
        return self.before in ("", ".", "!", "?")


class Context(NamedTuple):
    key: Callable[[Place], Any]  # None where it does not apply
    # For a habit that carries over to other words: it must be seen with two of these.
    varies: Callable[[Place], str] | None = None


WIDE = Context(lambda at: at[:2]), Context(lambda at: at[:3]), Context(lambda at: at.whole)
CONTEXTS = {
    "gap": (
        Context(lambda at: len(at.before) > CUT_LENGTH // 2 or None),
        Context(lambda at: at.before if at.word and not at.before.isalnum() else None, lambda at: at.word),
        Context(lambda at: (at.word, not at.before), lambda at: at.before),
        *WIDE,
    ),
    "shape": (
        Context(lambda at: (at.opens, not at.before) if at.word[:1].islower() else None, lambda at: at.word),
        Context(lambda at: at.word),
        Context(lambda at: (at.word, at.opens)),
        *WIDE,
    ),
}


def learn_spelling(tokenizer: Any, captions: Collection[str]) -> dict[str, str]:
    """Of a seeded sample, if there are more than `MOST_CAPTIONS`."""
    chosen = random.Random(0).sample(sorted(captions), min(len(captions), MOST_CAPTIONS))
    seen = [one for batch in batches_of(chosen, 1000) for one in _observed(tokenizer, batch)]
    places, usual_gaps, gaps, shapes = map(list, zip(*seen, strict=True)) if seen else ([], [], [], [])
    table = defaultdict(list)
    for kind, guesses, truths in (("gap", usual_gaps, gaps), ("shape", [AS_IT_IS] * len(places), shapes)):
        for level, context in enumerate(CONTEXTS[kind] if guesses != truths else ()):
            for key, value in _corrections(context, places, guesses, truths).items():
                table[value].append(_hashed(kind, level, key))
    return {value: " ".join(sorted(hashes)) for value, hashes in sorted(table.items())}


def decode(tokenizer: Any, sequences: Tensor, table: Table | None = None) -> list[str]:
    """Leaves out padding and markers. `[UNK]` stays, since it stands for a word that is lost."""
    markers = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    rows = [[token for token in row if token not in markers] for row in sequences.tolist()]
    if table:
        return [_spelled(list(filter(None, tokenizer.convert_ids_to_tokens(row))), table) for row in rows]
    return [join_words(tokenizer.decode(row, clean_up_tokenization_spaces=False)) for row in rows]


def _spelled(tokens: Sequence[str], table: Table) -> str:
    known, words = _by_hash(tuple(table.items())), [word for word, _, _ in _words(tokens)]

    def look_up(kind: str, at: Place, guess: str) -> str:
        for level, context in enumerate(CONTEXTS[kind]):
            if (key := context.key(at)) is not None:
                guess = known.get(_hashed(kind, level, key), guess)
        return guess

    return "".join(
        look_up("gap", at, gap) + _in_shape(at.word, look_up("shape", at, AS_IT_IS))
        for at, gap in zip(_places(words), _usual_gaps(words), strict=True)
    )


def _corrections(
    context: Context, places: list[Place], guesses: list[str], truths: list[str]
) -> dict[Any, str]:
    """The commonest truth for each key where that is right more often than the guesses, which it replaces."""
    keys = list(map(context.key, places))
    doubtful = {key for key, guess, truth in zip(keys, guesses, truths, strict=True) if guess != truth} - {
        None
    }
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        if key in doubtful:
            rows[key].append(row)
    found = {}
    for key, own in rows.items():
        [(value, count)] = Counter(truths[row] for row in own).most_common(1)
        if varies := context.varies:
            neighbours = {varies(places[row]) for row in own if truths[row] == value}
            if len(neighbours) < 2 or value.startswith("["):  # changes to characters suit only their own word
                continue
        if count > sum(guesses[row] == truths[row] for row in own):
            found[key] = value
            for row in own:
                guesses[row] = value
    return found


def _observed(tokenizer: Any, captions: list[str]) -> Iterator[tuple[Place, str, str, str]]:
    """Each word's place, its usual gap, and its gap and shape as written."""
    texts = [with_long_words_cut(one.strip()) for one in captions]
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    for text, encoding in zip(texts, tokenizer(texts, **options).encodings, strict=True):
        found, offsets, end = list(_words(encoding.tokens)), encoding.offsets, 0
        words = [word for word, _, _ in found]
        spans = [*((offsets[first][0], offsets[last][1]) for _, first, last in found), (len(text), len(text))]
        for at, usual, (start, stop) in zip(_places(words), _usual_gaps(words), spans, strict=True):
            shape = AS_IT_IS if at.word == tokenizer.unk_token else _shape_of(at.word, text[start:stop])
            yield at, usual, text[end:start].replace(CUT, ""), shape
            end = stop


def _words(tokens: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each with its first and last token."""
    starts = [index for index, token in enumerate(tokens) if not (index and token.startswith(CONTINUES))]
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=False):
        word = "".join(token.removeprefix(CONTINUES) for token in tokens[start:end])
        yield unicodedata.normalize("NFC", word), start, end - 1


def _places(words: list[str]) -> list[Place]:
    padded, caption = ["", *words, "", ""], stable_key(" ".join(words))
    return [Place(padded[n], padded[n + 1], padded[n + 2], (caption, n)) for n in range(len(words) + 1)]


def _usual_gaps(words: list[str]) -> list[str]:
    text, position, gaps = join_words(" ".join(words)), 0, []
    for word in words:
        gaps.append(gap := " " * text.startswith(" ", position))
        position += len(gap) + len(word)
    return [*gaps, ""]


@lru_cache(maxsize=2**16)
def _shape_of(word: str, written: str) -> str:
    for shape in (AS_IT_IS, CAPITALISED, IN_CAPITALS):
        if _in_shape(word, shape) == written:
            return shape
    lower = "".join(one.lower() if one.lower().upper() == one else one for one in written)
    capitals = [index for index, one in enumerate(written) if one != lower[index]]
    steps = SequenceMatcher(None, word, lower, autojunk=False).get_opcodes()
    return json.dumps([capitals, [(i, j, lower[k:m]) for step, i, j, k, m in steps if step != "equal"]])


def _in_shape(word: str, shape: str) -> str:
    if not shape.startswith("["):
        return word.upper() if shape == IN_CAPITALS else word[:1].upper() + word[1:] if shape else word
    capitals, changes = json.loads(shape)
    for start, end, new in reversed(changes):
        word = word[:start] + new + word[end:]
    return "".join(one.upper() if index in capitals else one for index, one in enumerate(word))


def _hashed(kind: str, level: int, key: Any) -> str:
    return f"{stable_key(kind, level, *(key if isinstance(key, tuple) else [key])) >> 15:x}"


@lru_cache(maxsize=2)
def _by_hash(table: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return {one: value for value, hashes in table for one in hashes.split()}
