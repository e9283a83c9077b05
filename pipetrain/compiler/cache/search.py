"""Keeps a search's result. It stands while the trainer answers each of the search's questions as it did then."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipetrain.compiler.cache.plan_cache import PlanCache
from pipetrain.compiler.capture.capture import CapturedStep
from pipetrain.compiler.compile import GraphStep
from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.search.search import Search, SearchJob
from pipetrain.ir.search import Candidate
from pipetrain.utils.errors import RefusedError

Question = int | Candidate  # a microbatch size to capture, or a candidate to check


class CachedSearch(Search):
    def __init__(self, cache: PlanCache, job: SearchJob[CapturedStep], given: PlanContext, keys: Sequence[str]) -> None:
        asking = job._replace(capture=self._ask, check=self._ask)
        super().__init__(asking, given.hardware, given.mesh, given.settings, keys)
        self._cache, self._trainer, self._given = cache, job, given
        self._answers: dict[Question, Any] = {}
        self._loaded: set[int] = set()  # the ids of those plans' variants

    def run(self, earlier: Candidate | None = None) -> tuple[GraphStep, CapturedStep]:
        first = None if earlier else self._digest(self._settings.train.microbatch_samples)
        key = first and self._cache.key("search", [], self._given, first, self._open, self._job.takes_any)
        digests, report = self._cache.load(key) or ((), None)
        if report and all(self._digest(question) == digest for question, digest in digests):
            choice = report.trials[0].candidate
            captured = self._ask(choice.microbatch_size)
            compiled = self._cache.plan(captured.graph, captured.largest, self._context(choice))
            return replace(compiled, plan=replace(compiled.plan, search=report)), captured
        compiled, captured = super().run(earlier)
        digests = [(question, self._digest(question)) for question in self._answers]
        if all(digest for _, digest in digests):
            self._cache.save(key, (digests, compiled.plan.search), (), "A search")
        if id(compiled.variants) not in self._loaded:
            self._cache.save_plan(
                captured.graph, captured.largest, replace(compiled, plan=replace(compiled.plan, search=None))
            )
        return compiled, captured

    def _planned(self, captured: CapturedStep, context: PlanContext) -> GraphStep:
        if found := self._cache.load_plan(captured.graph, captured.largest, context):
            self._loaded.add(id(found.variants))
        return found or super()._planned(captured, context)

    def _ask(self, question: Question) -> Any:
        if question not in self._answers:
            try:
                is_size = isinstance(question, int)
                self._answers[question] = (self._trainer.capture if is_size else self._trainer.check)(question)  # type: ignore[arg-type]
            except RefusedError as error:
                self._answers[question] = error
        if isinstance(answer := self._answers[question], RefusedError):
            raise answer
        return answer

    def _digest(self, question: Question) -> str | None:
        """Of the answer. None for graphs that are not cached."""
        try:
            answer = self._ask(question)
        except RefusedError as error:
            return f"refused: {error}"
        return (
            self._cache.key("search", [answer.graph, *filter(None, [answer.largest])], self._given)
            if answer
            else "allowed"
        )
