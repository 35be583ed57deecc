"""Work that needs the model. It runs in a thread, one job at a time, so leaving the page does not lose it."""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import streamlit as st

from neuroncat.app.pages import address, parts
from neuroncat.app.pages.terms import control_name
from neuroncat.app.pages.view import View
from neuroncat.catalog.errors import NeuroncatError, first_line, naming_options
from neuroncat.catalog.store.reader import Catalog
from neuroncat.catalog.store.runs import Run

Work = Callable[[Any, Any, Any], Any]  # of the module `neuroncat.ingest`, a Subject and a Progress
KEPT = 8


@dataclass
class BackgroundJob:
    label: str = "Waiting for an earlier job"
    done: float = 0
    finished: bool = False
    result: Any = None
    error: NeuroncatError | None = None


_JOBS: dict[Hashable, BackgroundJob] = {}
_MODEL = threading.Lock()


def offer(view: View, label: str, key: Hashable, work: Work, shown_by: str = "") -> Any:
    """A button that starts the work, then its progress. Gives its result, once there is one.

    When the work ends, the parameter `shown_by` goes back to its default, which is the latest result.
    """
    if view.read_only:
        return None
    job = _JOBS.get(key := (view.run.identity, key))
    if st.button(label, key=f"job-{hash(key)}", type="primary", disabled=bool(job and not job.finished)):
        for old in [old for old, each in _JOBS.items() if each.finished][:-KEPT]:
            del _JOBS[old]
        _JOBS[key] = BackgroundJob()
        threading.Thread(
            target=_run, args=(_JOBS[key], view, work), name="neuroncat-job", daemon=True
        ).start()
        st.rerun()
    if job is None:
        parts.note("This loads ", parts.code(view.run.model), " and runs it on this machine.")
    elif not job.finished:
        _follow(job, shown_by)
    elif job.error:
        parts.failure(job.error)
    return job and job.result


def offer_command(view: View, label: str, words: str, work: Work) -> None:
    """The same, and under it the command that does this work, which a read-only app shows too."""
    offer(view, label, words, work)
    st.code(view.command(words), language="bash", wrap_lines=True)


@st.fragment(run_every=0.5)
def _follow(job: BackgroundJob, shown_by: str) -> None:
    if job.finished:
        address.current().values.pop(shown_by, None)
        st.rerun()
    st.progress(min(job.done, 1.0), job.label)


@naming_options(control_name)
def _run(job: BackgroundJob, view: View, work: Work) -> None:
    try:
        with _MODEL:
            job.label = "Loading the model"
            from neuroncat import ingest
            from neuroncat.ingest.progress import Advance, Progress

            class Shown(Progress):
                @contextmanager
                def step(self, label: str, total: int) -> Iterator[Advance]:
                    job.label, job.done = label, 0
                    yield lambda done: setattr(job, "done", job.done + done / total)

            job.result = work(ingest, _subject(view.catalog.path, view.run), Shown())
    except NeuroncatError as error:
        job.error = error
    except Exception as error:  # no page is waiting on this thread to show it
        logging.exception("A job failed")
        job.error = NeuroncatError(f"{type(error).__name__}: {first_line(error)}")
    finally:
        job.finished = True


@lru_cache(maxsize=1)
def _subject(path: Any, run: Run) -> Any:
    """The last model stays loaded, for the next job."""
    from neuroncat.ingest import Subject

    return Subject(Catalog(path), run)
