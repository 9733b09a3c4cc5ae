"""`--keep-best` and `--patience`: which validation is the best so far, and when to give up on a better one.

Two results are tracked. `_kept` is that of the weights in best/. `_patience.best` is the best that was seen, which is
another only if no weights are kept or the disk was full. Both are stored, so a resume goes on from them.
"""

import logging
import re
from collections.abc import Callable, Collection
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from swarm.config import Config
from swarm.coordinator.state import GlobalState
from swarm.errors import UsageError
from swarm.events import ValidationEvent
from swarm.monitor.formatting import plural
from swarm.storage import best, files
from swarm.storage.best import Best
from swarm.storage.run_dir import RunDir

log = logging.getLogger(__name__)

StateDict = Callable[[], dict[str, Tensor]]

LOSS = "validation_loss"
_USUAL_MODES = {  # by the words of a metric's name. "accuracy_error" has both kinds, and so gives no warning
    "max": r"acc|accuracy|f1|precision|recall|auc|auroc|map|m?iou|dice|bleu|rouge\w*|r2|mcc|psnr|ssim|reward|match",
    "min": r"loss|error|err|perplexity|ppl|r?mse|mae|wer|cer",
}


class _Patience(Struct, frozen=True, kw_only=True):
    """The content of patience.json."""

    metric: str
    mode: Literal["min", "max"]
    best: Best | None = None
    misses: tuple[int, ...] = ()  # the versions that have been validated since, and were no better
    ran_out: tuple[int, int] | None = None  # the version at which the run finished early, and its --patience then


def criterion(config: Config) -> tuple[str, Literal["min", "max"]]:
    """The name that validations are compared by, and which end is the best."""
    given = config.keep_best or LOSS
    return (given.removesuffix(":max"), "max") if given.endswith(":max") else (given.removesuffix(":min"), "min")


def check_settings(config: Config, metrics: Collection[str] | None) -> None:
    """`metrics` has the names that a validation gives, and is None if there is nothing to validate on."""
    flag, (name, mode) = "--keep-best" if config.keep_best else "--patience", criterion(config)
    if metrics is None:
        way_out = "give the Task `validation`, or a language model --validation-data"
        raise UsageError(f"{flag} needs validation data, and this run has none: {way_out}; {flag}= switches it off")
    if not config.eval_every:
        raise UsageError(f"{flag} compares validations, and this run has only one, at its end: give --eval-every STEPS")
    if error := unknown_metric(config, metrics):
        raise error
    words = re.findall(r"[a-z]+(?:(?<=\b[fr])[12])?", name.lower().replace("_", " "))
    usual = [each for each, pattern in _USUAL_MODES.items() if any(re.fullmatch(pattern, word) for word in words)]
    if usual == ["max"] and config.keep_best == name:
        log.warning("--keep-best %s keeps the lowest %s; if higher is better, give --keep-best %s:max", *[name] * 3)
    elif usual == ["min"] and mode == "max":
        log.warning("--keep-best %s:max keeps the highest %s; if lower is better, leave :max out", name, name)


def unknown_metric(config: Config, metrics: Collection[str]) -> UsageError | None:
    """The error, if --keep-best names neither the loss nor one of `metrics`."""
    if (name := criterion(config)[0]) in (names := [LOSS, *metrics]):
        return None
    stem, _, suffix = name.rpartition(":")
    way_out = f"write {stem}:max or {stem}:min, not :{suffix}" if stem in names else f"choose {' or '.join(names)}"
    return UsageError(f"--keep-best cannot be {config.keep_best!r}: {way_out}")


class EarlyStopping:
    def __init__(self, state: GlobalState, run: RunDir) -> None:
        self._config, self._recipe, self._run = state.config, state.recipe, run
        self._metric, self._mode = criterion(state.config)
        self._kept = self._resume_kept(state.stamp.version) if state.config.keep_best else None
        self._patience = self._resume_patience(state.stamp.version)
        self.is_out_of_patience = self._patience.ran_out is not None
        if ran_out := self._patience.ran_out:
            log.warning(
                "this run has finished early, since %s had stopped improving. To train on, give a --patience above "
                "%d, or --patience= for none",
                self._metric,
                max(ran_out[1], len(self._patience.misses)),
            )

    def judge(self, event: ValidationEvent, values: dict[str, float], scored: StateDict, is_last: bool) -> None:
        """`scored` gives the weights that were scored. `values` has only the finite ones: no other is the best."""
        found, now = None, self._patience
        if (value := values.get(self._metric)) is not None:
            found = Best(metric=self._metric, mode=self._mode, value=value, step=event.step, version=event.version)
        if found and self._config.keep_best and found.is_better_than(self._kept):
            self._keep(found, scored)
        if found and found.is_better_than(now.best):
            now = replace(now, best=found, misses=())
        elif event.version > max((now.best.version if now.best else 0, *now.misses)):  # a resume may repeat steps
            now = replace(now, misses=(*now.misses, event.version))
        self._patience = now = self._checked(now, event.version)
        try:
            files.write_json(self._run.patience_file, now)
        except OSError as error:
            log.warning("cannot write %s: %s", self._run.patience_file, error.strerror)
        if now.ran_out and not (self.is_out_of_patience or is_last):
            so_far = f"the best is {self._renumbered(now.best)}" if now.best else "it has had no finite value"
            validations = plural(len(now.misses), "validation")
            log.info("finishing early: %s has not improved in %s; %s", self._metric, validations, so_far)
        self.is_out_of_patience = now.ran_out is not None

    def report(self) -> None:
        if self._kept:
            log.info("the best weights, with %s, are in %s", self._renumbered(self._kept), self._run.best_model)

    def _renumbered(self, found: Best) -> Best:
        return replace(found, step=self._run.step_at(found.version, self._config.batch_size, default=found.step))

    def _checked(self, patience: _Patience, version: int) -> _Patience:
        """Once patience has run out, it stays so, even if the run's last validation is the best after all."""
        limit = self._config.patience
        if limit and len(patience.misses) >= limit and not patience.ran_out:
            return replace(patience, ran_out=(version, limit))
        return patience

    def _keep(self, found: Best, scored: StateDict) -> None:
        try:
            best.save(self._run, found, scored(), self._recipe.stored)
        except OSError as error:
            log.warning("cannot keep the weights of step %d in %s: %s", found.step, self._folder, error.strerror)
        self._kept = best.read_record(self._run)  # a failure may have come before the rename or after it

    @property
    def _folder(self) -> str:
        return str(self._run.best_model.parent)

    def _resume_kept(self, version: int) -> Best | None:
        """Weights that new ones cannot be compared with are moved out of the way, and never deleted."""
        files.temporary_path(self._run.best_model).unlink(missing_ok=True)
        try:
            if (kept := best.read_record(self._run)) is None:
                return None
        except UsageError as error:
            reason = str(error)
        else:
            best.repair(self._run, kept)
            if version and (kept.metric, kept.mode) == (self._metric, self._mode):
                return kept
            reason = f"it was chosen by {kept.metric}:{kept.mode}" if version else "the run starts again from step 0"
        log.warning("moved %s to %s, since %s", self._folder, best.set_aside(self._run), reason)
        return None

    def _resume_patience(self, version: int) -> _Patience:
        """Without the validations after `version`, which a crash has undone."""
        path, afresh = self._run.patience_file, _Patience(metric=self._metric, mode=self._mode, best=self._kept)
        try:
            stored = files.read_json(path, _Patience) if version and path.exists() else afresh
        except UsageError as error:
            log.warning("%s; patience counts afresh", error)
            stored = afresh
        has_lost_its_best = self._config.keep_best and stored.best and not self._kept
        is_behind = self._kept and self._kept.is_better_than(stored.best)
        if (stored.metric, stored.mode) != (self._metric, self._mode) or has_lost_its_best or is_behind:
            stored = afresh
        if stored is afresh:
            path.unlink(missing_ok=True)
        if stored.best and stored.best.version > version and not self._kept:  # those weights are gone for good
            stored = afresh
        limit, ran_out = self._config.patience, stored.ran_out
        is_still_out = ran_out and limit and ran_out[0] <= version and limit <= ran_out[1]
        misses = tuple(each for each in stored.misses if each <= version)
        return self._checked(replace(stored, misses=misses, ran_out=ran_out if is_still_out else None), version)
