"""The tests ingest the same few grids again and again, and listing a tiny grid's rules is a third of such an ingest.

So an ingest takes the list from an earlier one on the same problems. The real code makes each list the first time,
and a test that makes a `Rulebook` itself always gets a new one.
"""

from contextlib import contextmanager
from copy import copy
from unittest.mock import patch

from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.run import ingestion, settings


@contextmanager
def listing_rules_once():
    books, hashes, hash_of = {}, {}, settings.Job.families.func

    def all_that_rules_depend_on(task):
        return task.identity, task.name, task.expression, *settings.FAMILIES

    def rulebook(problems):
        key = all_that_rules_depend_on(problems.task), problems.a.tobytes(), problems.b.tobytes()
        books[key] = books.get(key) or Rulebook(problems)
        book = copy(books[key])
        book.problems = problems
        return book

    def families(job):
        key = all_that_rules_depend_on(job.task)
        hashes[key] = hashes.get(key) or hash_of(job)
        return hashes[key]

    with (
        patch.object(ingestion, "Rulebook", rulebook),
        patch.object(settings.Job, "families", property(families)),
    ):
        yield
