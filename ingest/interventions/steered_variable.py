"""The variable that steering sets, and what it means for an answer to follow it.

The variable is a SQL expression of a, b, the result and the task's own variables. If it reads only the result, the
model has followed when its answer has the chosen value. Otherwise each prompt has counterfactuals: the nearest
prompts with the chosen value, by the fewest digits or words changed and then the smallest change. 36 + 59 without
a carry is 30 + 59 or 36 + 53. A sample of a range may lack those, and its nearest prompt then has another answer for
other reasons too. So there a counterfactual differs in just one digit.
The model has followed when it gives a counterfactual's tokens at the steered places.
"""

import re

import numpy as np

from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.store.literals import listed, quoted
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.sql_errors import refusing
from neuroncat.catalog.tasks.task import Problems
from neuroncat.ingest.labels.groups import Grouping
from neuroncat.ingest.prompts.tokens import STOP, Prompts


class SteeredVariable:
    def __init__(self, catalog: Catalog, text: str, prompts: Prompts, places: list[int]) -> None:
        self.catalog, self.text, self.places = catalog, text, places
        self.task = prompts.problems.task
        self.truth = self.of(prompts.problems)
        self.of_result = not re.search(r"\b(a|b|variables)\b", text, re.IGNORECASE)
        self.answers = prompts.written(STOP)[:, ::-1]  # [prompts, places]
        self.operands = np.c_[prompts.problems.a, prompts.problems.b]
        powers = 10 ** np.arange(len(str(np.abs(self.operands).max())))
        self.digits = np.hstack(
            [
                codes[:, None] if axis.words else np.c_[codes < 0, np.abs(codes)[:, None] // powers % 10]
                for axis, codes in zip((self.task.a, self.task.b), self.operands.T, strict=True)
            ]
        )
        self.forced = np.delete(self.answers, places, axis=1)
        if self.of_result and Grouping.by(0 * self.truth, *self.forced.T).determines(self.truth):
            raise NeuroncatError(
                f"no token at the bag's places ({', '.join(map(str, places))}) can change {text}:"
                f" pass another {option('variable')}"
            )

    def of(self, problems: Problems) -> np.ndarray:
        variables = {f"own_{at}": problems[name] for at, name in enumerate(self.task.variables)}
        return self._evaluate(a=problems.a, b=problems.b, result=problems.result, **variables)

    def can_follow(self, prompt: int, goal: int) -> bool:
        """Not if it has the value already, or if no change of the tokens at the steered places could give it.

        For a variable of the result, that is so if no answer with the value has one of the prompt's forced tokens.
        """
        if self.truth[prompt] == goal:
            return False
        if self.of_result:
            return bool((self.forced[self.truth == goal] == self.forced[prompt]).any(0).all())
        wanted = self._wanted(prompt, goal)
        return bool(wanted) and self.answers[prompt, self.places].tolist() not in wanted

    def followed(
        self, picked: np.ndarray, goals: np.ndarray, predicted: np.ndarray, said: list[str]
    ) -> np.ndarray:
        """From the model's tokens [picked, places], and the answers that they make as text."""
        if not self.of_result:
            cases = zip(picked, goals, predicted[:, self.places].tolist(), strict=True)
            return np.array([tokens in self._wanted(prompt, goal) for prompt, goal, tokens in cases])
        results = [self._result_of(text) for text in said]
        followed = np.array([result is not None for result in results])
        numbers = np.array([result for result in results if result is not None], dtype=np.int64)
        followed[followed.copy()] = self._evaluate(result=numbers) == goals[followed]
        return followed

    def _result_of(self, said: str) -> int | None:
        """An answer's first token may hold the end of the prompt too, as in "=-"."""
        if words := self.task.words("result"):
            return words.index(said.strip()) if said.strip() in words else None
        number = r"\W*?(-?[0-9]{1,18})" if self.task.has_negative_results else r"([0-9]{1,18})"
        return int(match[1]) if (match := re.fullmatch(number, said)) else None

    def _wanted(self, prompt: int, goal: int) -> list[list[int]]:
        """Its counterfactuals' tokens at the steered places. One that differs in a token forced before them is no use."""
        others = np.flatnonzero(self.truth == goal)
        changed = (self.digits[others] != self.digits[prompt]).sum(1)
        if self.task.sampled and changed.min() > 1:
            return []
        others = others[changed == changed.min()]
        distance = np.abs(self.operands[others] - self.operands[prompt]).sum(1)
        answers = self.answers[others[distance == distance.min()]]
        forced = np.setdiff1d(np.arange(self.places[0], answers.shape[1]), self.places)
        return answers[(answers[:, forced] == self.answers[prompt, forced]).all(1)][:, self.places].tolist()

    def _evaluate(self, **columns: np.ndarray) -> np.ndarray:
        rows = np.column_stack([*columns.values()])
        source = listed(", ".join(columns), rows)
        if variables := [name for name in columns if name.startswith("own_")]:
            names = ", ".join(map(quoted, self.task.variables))
            source = f"(SELECT *, MAP([{names}], [{', '.join(variables)}]) AS variables FROM {source})"
        query = f"SELECT ({self.text}\n) AS value FROM {source} ORDER BY position"
        with refusing(f"{self.text!r} is not an expression of a, b and result"):
            values = self.catalog.arrays(query)["value"]
        if values.dtype.kind not in "iub" or len(values) != len(rows) or np.ma.is_masked(values):
            raise NeuroncatError(f"{self.text!r} must give a whole number for each prompt; divide with //")
        return values.astype(np.int64)
