"""Runs as training data. The preview and the export walk the same groups, so they cannot disagree."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import mode

from coevolve.formats.training_files import FileType, encode_rows
from coevolve.formats.training_rows import Row, advantage_row, preference_row, sft_rows
from coevolve.formats.vision_rows import convert_to_vision_row
from coevolve.rewards.advantages import Moments, penalised_reward
from coevolve.rewards.attempts import Attempt, count_milestones
from coevolve.rewards.critics import Critics, CrossFitted
from coevolve.rewards.options import Options
from coevolve.rewards.ranking import prediction
from coevolve.rewards.selection import History, Selection, select
from coevolve.schema.errors import Invalid
from coevolve.schema.hashing import stable_int
from coevolve.server.queries.dataset_attempts import Outline, Reader, choose_runs
from coevolve.server.queries.dataset_summary import DatasetSummary, add_counts, count_advantage, in_words


class Dataset:
    """Read it once, with `preview`, `rows` or `file`. `summary` is complete when that has ended."""

    def __init__(self, names: Sequence[str], options: Options, earlier: Sequence[str] = ()) -> None:
        """`earlier` runs give the trajectory-aware method statistics and successes to replay, and no rows."""
        runs = choose_runs([*earlier, *names])
        self.options = options
        self._reader = Reader(runs, options)
        self._earlier = {run.pk for run in runs if run.name in earlier}
        pooled = options.chosen_method == "cross-harness-grpo"
        # A hint makes it another task, so hinted attempts are never pooled with the rest.
        self._group_of = {run.pk: 0 if pooled and run.purpose != "hinted" else run.pk for run in runs}
        self._progress: Counter[tuple[float, bool]] = Counter()
        self._potential: Counter[tuple[float, bool]] = Counter()
        self.summary = DatasetSummary(
            runs=[run.name for run in runs],
            format=options.chosen_format,
            method=options.chosen_method,
            subagents=self._reader.count_subagents(),
        )

    def preview(self) -> DatasetSummary:
        for _ in self._selections():
            pass
        return self.summary

    def file(self, file_type: FileType) -> Iterator[bytes]:
        """If there is no row, it raises Invalid in place of the first chunk."""
        return encode_rows(self._some_rows(), file_type)

    def _some_rows(self) -> Iterator[Row]:
        yield from self.rows()
        if not self.summary.trajectories:
            raise Invalid("Nothing to export: there are no trajectories.")
        if not self.summary.rows:
            raise Invalid(f"Nothing to export. Every trajectory was left out: {in_words(self.summary.excluded)}.")

    def rows(self) -> Iterator[Row]:
        return map(convert_to_vision_row, self._build_rows()) if self.options.vision else self._build_rows()

    def _build_rows(self) -> Iterator[Row]:
        for selection, outlines in self._selections():
            for pick in selection.picks:
                source = self._reader.source(outlines[pick.attempt.id])
                if pick.rejected:
                    yield preference_row(source, self._reader.source(outlines[pick.rejected.id]), pick)
                elif self.summary.format == "sft":
                    yield from sft_rows(source, pick, self.options)
                else:
                    yield advantage_row(source, pick, selection.regime)

    def _tasks(self) -> Iterator[tuple[str, dict[int, Outline], list[list[Outline]]]]:
        """One task at a time, with its groups. A trajectory without a task id is a task of its own."""

        def group_of(outline: Outline) -> int:
            return self._group_of[outline.run_id]

        for task, of_task in groupby(self._reader.outlines("task_key", "run_id"), lambda each: each.task or each.id):
            outlines = {outline.id: outline for outline in of_task}
            groups = groupby(sorted(outlines.values(), key=group_of), group_of)
            yield str(task), outlines, [list(members) for _, members in groups]

    def _selections(self) -> Iterator[tuple[Selection, dict[int, Outline]]]:
        options = self.options
        moments = self._running_moments() if options.chosen_method == "trajectory-aware" else None
        critics = self._fit_critics() if options.chosen_method == "mira" else None
        for task, outlines, groups in self._tasks():
            successes: list[Attempt] = []
            for batch, group in enumerate(groups):
                attempts, run_id = _attempts(group), group[0].run_id
                learned: History | Critics | None = critics.for_task(task) if critics else None
                if attempts and moments is not None:
                    learned = History(moments[run_id], successes, stable_int(options.seed, group[0].task, batch))
                if run_id not in self._earlier:
                    selection = select(attempts, options, learned) if attempts else Selection([])
                    self._count(group, selection, outlines)
                    yield selection, outlines
                successes += [attempt for attempt in attempts if attempt.success]
        if critics:
            self.summary.predictions = {
                "milestones": prediction(self._progress),
                "potential": prediction(self._potential),
            }

    def _fit_critics(self) -> CrossFitted:
        groups = ((task, _attempts(group)) for task, _, groups in self._tasks() for group in groups)
        return CrossFitted((task, attempts, count_milestones(attempts)) for task, attempts in groups)

    def _running_moments(self) -> dict[int, Moments]:
        """For each run, the statistics of its rewards and those of the runs before it."""
        moments, by_run = Moments(), {}
        for outline in self._reader.outlines("run_id"):
            if outline.attempt:
                moments = moments.including(penalised_reward(outline.attempt, self.options.format_penalty))
                by_run[outline.run_id] = moments
        return by_run

    def _why_unusable(self, group: list[Outline], reason: str) -> str:
        """The method saw only the attempts that were let through. If the others would have helped, blame their loss."""
        kept, missed = _attempts(group), [outline for outline in group if outline.left_out]
        if reason == "equal_rewards":
            missed = [each for each in missed if each.reward not in (None, kept[0].reward)]
        elif reason == "low_reward":
            missed = [each for each in missed if each.reward is not None and each.reward >= self.options.min_reward]
        elif kept and reason != "single_attempt":
            return reason
        return mode(each.left_out for each in missed) if missed else reason

    def _count(self, group: list[Outline], selection: Selection, outlines: dict[int, Outline]) -> None:
        summary = self.summary
        unfit = Counter(outline.left_out for outline in group if outline.left_out)
        unusable = self._why_unusable(group, selection.unusable)
        summary.groups += 1
        summary.trajectories += len(group)
        add_counts(summary.excluded, unfit + selection.left_out)
        if unusable:
            add_counts(summary.unusable_groups, Counter([unusable]))
        else:
            summary.usable_groups += 1
        if selection.regime:
            add_counts(summary.regimes, Counter([selection.regime]))
        milestones = count_milestones(_attempts(group))
        for pick in selection.picks:
            if pick.credits:
                self._progress[len(pick.attempt.milestones) / milestones, pick.attempt.success] += 1
                self._potential[round(pick.credits[-1].potential, 3), pick.attempt.success] += 1
            used = [pick.attempt, pick.rejected] if pick.rejected else [pick.attempt]
            masked = pick.attempt.mistakes if summary.method == "cold-start" else 0
            rows = pick.attempt.turns - masked if self.options.per_turn else 1
            summary.rows += rows
            summary.text_only_rows += rows * any(outlines[attempt.id].text_only for attempt in used)
            summary.model_labelled_rows += rows * outlines[pick.attempt.id].model_labelled
            summary.replayed_rows += pick.replayed
            summary.exported += 0 if pick.replayed else len(used)
            if pick.advantage is not None:
                count_advantage(summary, pick.advantage)


def _attempts(group: list[Outline]) -> list[Attempt]:
    return [outline.attempt for outline in group if outline.attempt]
