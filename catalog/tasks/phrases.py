"""Conditions on prompts as people write them: the words of a label, a short phrase such as "ends in 7", or SQL.

A phrase is clauses joined by "and" or "or". Each is a subject, which is the result unless one has been named, and
one of `PREDICATES`. Whatever a heuristic's description can say is a phrase, and means that heuristic's prompts.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.tasks.task import Task
from neuroncat.catalog.tasks.variables import DIGIT_NAMES, VARIABLES

_LEAD = r"\s*(?:echo[\w ]*: *)?(?:(high|low) +)?(when|where|if|unless)\b"
_SIGNS = {
    "<=": "at most|<=",
    ">=": "at least|>=",
    "<": "below|under|less than|smaller than|<",
    ">": "above|over|more than|greater than|larger than|>",
}
_IS, _WHOLE = r"(?:is |are |equals |equal to |is equal to |==? ?)", r"\d{1,18}"
_OR = r"(?:,? or |, |,(?!\d{3}\b))"  # 1,200 is not a list of 1 and 200
_REMAINDERS = rf"({_WHOLE}(?: (?:round )?to {_WHOLE}|(?:{_OR}{_WHOLE})*))"
_DIGIT = rf"({'|'.join(DIGIT_NAMES)}) digit (\d)"
# SQL of these words and signs alone takes a moment, and no memory, whoever wrote it.
_PLAIN = (
    r"(?:\b(?:a|b|result|correct|held_out|and|or|not|in|between|like|abs|least|greatest|cos|pi|true|false)\b"
    r"|printf\('%0\dd'|'[\d_]*'|variables\['\w+'\]|[-+*/%<>=!(),.\s\d])*"
)


@dataclass(frozen=True)
class _Topic:
    sql: str
    words: tuple[str, ...]  # that its values stand for
    others: dict[str, str]  # every subject's SQL, by its name

    @cached_property
    def values(self) -> str:
        """A pattern for what it can be compared with."""
        return _any([*map(_tidy, self.words), *self.others, "b's"], rf"-?{_WHOLE}")

    def value(self, text: str) -> str:
        words = [_tidy(word) for word in self.words]
        for among, wanted in ((words, text), ([word.lower() for word in words], text.lower())):
            if wanted in among:
                return str(among.index(wanted))
        if text.lower() == "b's":
            return re.sub(r"\ba\b", "b", self.sql)
        return self.others.get(text.lower(), text)


def as_sql(text: str, task: Task) -> str:
    """A condition on `prompts`. What is no phrase is taken for SQL, in which `mod` may stand for `%`."""
    lead = re.match(_LEAD, text, re.IGNORECASE) if not re.match(r"\s*if\(", text, re.IGNORECASE) else None
    text = text[lead.end() :] if lead else text
    sql = _phrase(_tidy(text), task) or re.sub(
        r"('[^']*')|(?<=[\w)])\s+mod(?:ulo)?\s*(?=\d)",
        lambda found: found[1] or " % ",
        text,
        flags=re.IGNORECASE,
    )
    return f"NOT ({sql}\n)" if lead and lead[2].lower() == "unless" else sql


def direction(text: str) -> int:
    """1 for a label's words that begin "High when", -1 for "Low when", and else 0."""
    lead = re.match(_LEAD, text, re.IGNORECASE)
    return {"high": 1, "low": -1}.get((lead[1] or "").lower(), 0) if lead else 0


def is_plain(sql: str) -> bool:
    """It is only arithmetic on a prompt's numbers, as the SQL of every phrase is."""
    return bool(re.fullmatch(_PLAIN, sql, re.IGNORECASE))


def _phrase(text: str, task: Task) -> str | None:
    names = _subjects(task)
    both = {"a and b": "ab", "both operands": "ab", "both": "ab"}
    sql, named = "", ["result"]
    while text:
        if subject := re.match(rf"({_any([*both, *names])})(?: |(?=[<>=]))", text, re.IGNORECASE):
            named, text = list(both.get(subject[1].lower(), [subject[1].lower()])), text[subject.end() :]
        clauses = [_clause(text, _Topic(names[name], task.words(names[name]), names)) for name in named]
        read = [clause for clause in clauses if clause]
        if len(read) < len(named) or len({rest for _, rest in read}) > 1:
            return None
        joint, _, text = read[0][1].strip().partition(" ")
        sql += f"({' AND '.join(condition for condition, _ in read)}) {joint.upper()} "
    return sql.strip()


def _clause(text: str, subject: _Topic) -> tuple[str, str] | None:
    """The SQL of the predicate that the text begins with, and the rest of the text."""
    negation = re.match(r"(?:(is |are )|do(?:es)? )not ", text, re.IGNORECASE)
    if negation:
        text = (negation[1] or "") + text[negation.end() :]
    for pattern, write in PREDICATES:
        pattern = pattern.replace("VALUE", subject.values)
        if found := re.match(rf"{pattern}(?= (?:and|or) .|$)", text, re.IGNORECASE):
            sql = write(subject, *found.groups())
            return f"NOT ({sql})" if negation else sql, text[found.end() :]
    return None


def _subjects(task: Task) -> dict[str, str]:
    names = {variable.words: sql for sql, variable in VARIABLES.items()}
    for sql, variable in VARIABLES.items():
        if variable.is_difference:
            names[variable.words.partition(" minus ")[0]] = sql.partition(" - ")[0]
    for power, column in [*enumerate(DIGIT_NAMES), (0, "last"), (0, "ones")]:
        for owner, number in (("a's ", "a"), ("b's ", "b"), ("result's ", "result"), ("", "result")):
            names[f"{owner}{column} digit"] = f"abs({number}) // {10**power} % 10"
    names |= {"answer": "result", "a + b": "a + b", "a - b": "a - b"}
    names |= {name: f"variables['{name}']" for name in task.variables}
    return {_tidy(name): sql if sql.isalpha() else f"({sql})" for name, sql in names.items()}


def _remainders(number: str, modulus: int, choices: str) -> str:
    """Counted up from the multiple below, on either side of zero."""
    among = list(map(int, re.findall(r"\d+", choices)))
    if max(among) >= modulus:
        raise NeuroncatError(f"{choices} cannot be the remainder of a division by {modulus}")
    left = f"({number} % {modulus} + {modulus}) % {modulus}"
    if " to " not in choices.lower():
        return f"{left} IN ({', '.join(map(str, among))})"
    first, last = among
    return (
        f"{left} BETWEEN {first} AND {last}" if first <= last else f"({left} >= {first} OR {left} <= {last})"
    )


def _ending(subject: _Topic, choices: str) -> str:
    """Each choice has as many digits as it is written with: 7 is not 07."""
    each = [choices] if " to " in choices.lower() else re.findall(r"\d+", choices)
    widths = [max(map(len, re.findall(r"\d+", choice))) for choice in each]
    endings = (
        _remainders(f"abs({subject.sql})", 10**width, choice)
        for width, choice in zip(widths, each, strict=True)
    )
    return f"({' OR '.join(endings)})"


def _digits(subject: _Topic, said: str, *_: str) -> str:
    columns = ((DIGIT_NAMES.index(name), digit) for name, digit in re.findall(_DIGIT, said.lower()))
    return " AND ".join(f"abs({subject.sql}) // {10**power} % 10 = {digit}" for power, digit in columns)


def _wave(subject: _Topic, percent: str, period: str, peak: str) -> str:
    return f"cos(2 * pi() * ({subject.sql} - {peak}) / ({period})) > cos(pi() * {percent} / 100)"


def _among(subject: _Topic, choices: str) -> str:
    found = re.findall(rf"(?:^|{_OR})({subject.values})(?={_OR}|$)", choices, re.IGNORECASE)
    return f"{subject.sql} IN ({', '.join(map(subject.value, found))})"


def _between(subject: _Topic, low: str, high: str) -> str:
    return f"{subject.sql} BETWEEN {subject.value(low)} AND {subject.value(high)}"


def _compared(sign: str) -> Callable[[_Topic, str], str]:
    return lambda subject, other: f"{subject.sql} {sign} {subject.value(other)}"


# Each pattern's groups go to its function, after the subject. VALUE is a number, a task's word or another subject.
PREDICATES: list[tuple[str, Callable[..., str]]] = [
    (rf"end(?:s|ing)? (?:in|with) {_REMAINDERS}", _ending),
    (
        rf"{_IS}?(even|odd)",
        lambda subject, word: _remainders(subject.sql, 2, str(int(word.lower() == "odd"))),
    ),
    (
        rf"{_IS}?(?:(?:a )?multiples? of|divisible by) ({_WHOLE})",
        lambda subject, modulus: _remainders(subject.sql, int(modulus), "0"),
    ),
    (
        rf"mod(?:ulo)? ?({_WHOLE}) ?{_IS}{_REMAINDERS}",
        lambda subject, modulus, choices: _remainders(subject.sql, int(modulus), choices),
    ),
    (rf"ha(?:s|ve) ({_DIGIT}(?: and {_DIGIT})*)", _digits),
    (r"is in top (\d+)% of a wave of period (\d+(?:/\d+)?) that peaks at (\d+(?:\.\d+)?)", _wave),
    (rf"{_IS}?(?:from )?(VALUE) to (VALUE)", _between),
    (rf"{_IS}?between (VALUE) and (VALUE)", _between),
    *((rf"{_IS}?(?:{words}) ?(VALUE)", _compared(sign)) for sign, words in _SIGNS.items()),
    (rf"{_IS}?negative", lambda subject: f"{subject.sql} < 0"),
    (rf"{_IS}(VALUE(?:{_OR}VALUE)*)", _among),
]


def _any(texts: list[str], *patterns: str) -> str:
    """The longest first, so that "a plus b" is not read as "a"."""
    return f"(?:{'|'.join([*map(re.escape, sorted(texts, key=len, reverse=True)), *patterns])})"


def _tidy(text: str) -> str:
    text = " ".join(text.replace("−", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())
    return re.sub(r"\bthe (?=\S)", "", text, flags=re.IGNORECASE).removesuffix(".")
