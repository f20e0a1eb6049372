"""The tokenisation behind published COCO caption scores, without Java.

The COCO evaluation runs Stanford's Penn Treebank tokeniser, lower-cases its output and drops punctuation.
These rules cover what captions hold; addresses, emoticons and markup are split at their symbols. Where
Stanford's would split its own output again ("AT&T" but "at & t"), ours picks one form, so that references
score the same whether they come raw or tokenised. Each Chinese or Japanese character is a token.
"""

import html
import re
import unicodedata

from hf_multiloss.common.cjk import space_characters

# The COCO evaluation means to drop brackets too, but looks for their names in upper case, so they stay.
_SPELLINGS = {
    "(": "-lrb-",
    ")": "-rrb-",
    "[": "-lsb-",
    "]": "-rsb-",
    "{": "-lcb-",
    "}": "-rcb-",
    "£": "#",
    "€": "$",
    "¢": "cents",
    "¼": "1/4",
    "½": "1/2",
    "¾": "3/4",
}
_PUNCTUATION = frozenset("'\"`.?!,:;-“”«»…\N{LEFT SINGLE QUOTATION MARK}\N{EN DASH}\N{EM DASH}")

_ABBREVIATION = (
    "mr|mrs|ms|dr|drs|prof|jr|sr|rev|hon|pres|gov|sen|rep|gen|col|capt|lt|sgt|maj|ph[.]d"
    "|st|ste|ave|blvd|rd|rt|mt|ft|sq|ct|bldg|calif|fla|penn|va"
    "|inc|co|corp|ltd|bros|dept|univ|assn|intl|natl|mfg|est|ext|tel|etc|vs|cf|al"
    "|jan|feb|mar|apr|jun|jul|aug|sep|sept|oct|nov|dec|mon|tue|tues|wed|thu|thurs|fri"
)
# Python counts accents and vowel signs as non-letters, and fractions and superscripts as letters.
# Atomic, since Thai is in both halves, and a failed match would try every choice between them.
_LETTER = r"(?>[^\W\d_¹²³¼½¾]|[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0981-\u0e4e])"
_ALPHANUMERIC = rf"(?>{_LETTER}|\d)"
_WORD_END = rf"(?!{_LETTER})"
_CLITIC = rf"(?:n't|'(?:s|m|d|re|ve|ll)){_WORD_END}"
_PART = rf"(?:[dlo]'(?={_ALPHANUMERIC}{{2}}))?{_ALPHANUMERIC}+"

# At each position the rule with the longest match wins, as in a lexer.
_RULES = [
    re.compile(rule)
    for rule in (
        rf"{_PART}(?:[-_\u2010\u2011]{_PART})*",  # t-shirt, o'clock
        r"[a-z\d]+(?:-[a-z]+){0,2}(?:/[a-z\d]+(?:-[a-z]+){0,2}){1,2}",  # and/or, 1/2
        r"[a-z\d][a-z\d.,]{0,30}(?:-[a-z\d]+)+",  # 2.5-inch
        rf"{_LETTER}{_ALPHANUMERIC}*(?:[.!?]{_LETTER}{_ALPHANUMERIC}*)+",  # example.com
        r"[-+]?(?:\d*(?:[.,:]\d+)+|\d+)",  # 1,000.5 and 5:55
        rf"(?:{_ABBREVIATION}|[a-z](?:\.[a-z])+)\.",  # st. and u.s.
        r"[a-z]\.(?=\s+(?!(?:an?|the|this|there|it|s?he|they)\b)\w)",  # an initial, unless a sentence ends
        r"(?:nos?|figs?|ca)\.(?=\s?\d)",  # no. 5
        _CLITIC,
        rf"{_LETTER}+[aeiouy]'[aeiou]{_LETTER}*",  # ma'am
        rf"'n'|'(?:n|em|till?|cause|[2-9]0s){_WORD_END}|'\d\d(?!\S)|y'(?= ?all)|ol'|c'mon|li'l|dunkin'",
        r"[a-z]{1,2}&[a-z]{1,2}\b",  # at&t
        rf"[#@]{_LETTER}+",
        r"-[lr][rsc]b-|[?!]+|\.{3,}|-{2,4}|\*+|_+|#+|\S",
    )
]
# Set apart beforehand, since the rules would take "cannot" and the "don" of "don't" for whole words.
_FUSED_WORD = re.compile(
    r"(?<![\w-])(?:can(?=not\b)|gon(?=na\b)|wan(?=na\b)|got(?=ta\b)|(?:lem|gim)(?=me\b))|[a-z](?=n't\b)"
)
_ENTITY = re.compile(r"&(?:amp|quot|apos|lt|gt|nbsp);")


def tokenize(text: str) -> list[str]:
    """Lower-case Treebank tokens without punctuation: "A dog's toy." gives a, dog, 's, toy."""
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), space_characters(text).lower())
    text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").replace("\N{SOFT HYPHEN}", "")
    text = _FUSED_WORD.sub(r"\g<0> ", text)

    tokens = []
    for chunk in re.finditer(r"\S+", text):
        if chunk[0].isalpha():  # Nearly every word, and no rule would split it.
            tokens.append(chunk[0])
            continue
        start = chunk.start()
        while start < chunk.end():
            token = max((match[0] for rule in _RULES if (match := rule.match(text, start))), key=len)
            start += len(token)
            if not _is_dropped(token):
                tokens.append(_SPELLINGS.get(token, token))
    return tokens


def _is_dropped(token: str) -> bool:
    if len(token) > 1:
        return not token.strip(".-")
    # Stanford's tokeniser deletes what it has no rule for: control characters and emoji.
    return token in _PUNCTUATION or unicodedata.category(token).startswith("C") or token >= "\U0001f000"
