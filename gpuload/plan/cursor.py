"""Tracks a loader's position and where its next pass starts. The rules for epochs, peeks and restores are here."""

import math
from collections import deque
from dataclasses import dataclass

from gpuload.errors import OptionError
from gpuload.plan.sizing import EpochOrders
from gpuload.plan.state import PassPosition, State
from gpuload.plan.steps import BEGINNING, EpochPosition, Milestone, Stepping

_REMEMBERED_PASSES = 64  # how far back `rewind` can reach


@dataclass
class Pass:
    """The record of one iteration over a loader."""

    start: PassPosition
    length: float  # in steps; math.inf if the loader is endless
    stepping: Stepping
    orders: EpochOrders
    requested: int | None  # the number that set_epoch() asked for, if it was called before this pass
    delivered: int = 0  # batches
    exhausted: bool = False  # its iterator has raised StopIteration
    dropped: bool = False  # its iterator is gone, or a newer pass has begun

    def mark(self, rewind: int = 0) -> PassPosition:
        """Return the position after the delivered batches, or `rewind` batches before that."""
        steps = self.delivered - rewind
        return PassPosition(self.stepping.advance(self.start.place, steps), self.start.number, self.start.taken + steps)


class Cursor:
    """Records a loader's passes since its last restore, and derives its position from them.

    The methods take a Stepping, because the world size may change until a pass begins.
    """

    def __init__(self, steps: float | None) -> None:
        self.steps = steps  # the length of a pass, or None if a pass is an epoch
        self.uses_set_epoch = False
        self.peeks = 0  # first passes that were left after one batch
        # This is a saved state, or a number of steps from the start. A new loader counts as restored to step 0.
        self._restore_point: State | int = 0
        # A state says nothing of the batches before the last change of a mixture. Steps are counted on from there.
        self._earliest = BEGINNING
        self._passes: deque[Pass] = deque(maxlen=_REMEMBERED_PASSES)
        self._requested: int | None = None  # the number that set_epoch() has asked for the next pass

    def restore(self, where: State | int, earliest: Milestone) -> None:
        self._restore_point, self._requested, self.peeks, self._earliest = where, None, 0, earliest
        self._passes.clear()

    def check_reachable(self, step: int) -> None:
        if step < self._earliest.step:
            raise self._before_change_error(f"Step {step}")

    def set_epoch(self, number: int) -> None:
        if self.steps == math.inf and number > 0:
            raise OptionError(
                f"An endless loader has one pass, so set_epoch({number}) names none. Pass steps=n to have "
                "passes of n batches."
            )
        self._requested, self.uses_set_epoch = number, True

    def begin(self, stepping: Stepping, orders: EpochOrders) -> Pass:
        """Start the next pass, and abandon the one before."""
        self.abandon()
        self._undo_peek()
        start = self._next_start(stepping)
        self._passes.append(Pass(start, self._steps_left(start, stepping), stepping, orders, self._requested))
        self._requested = None
        return self._passes[-1]

    def abandon(self) -> None:
        if self._passes:
            self._passes[-1].dropped = True

    def skipped_steps(self) -> bool:
        """Return whether the pass before the current one was left unfinished."""
        return len(self._passes) > 1 and self._passes[-2].delivered < self._passes[-2].length < math.inf

    def stranded(self, stepping: Stepping) -> int:
        """Count the samples that the first pass after a restore would lose, because no step can take them."""
        restored, latest = self._restored_position(stepping), self._passes[-1]
        resumes = len(self._passes) == 1 and stepping.next_step_start(latest.start.place) == stepping.next_step_start(
            restored.place
        )
        epoch_is_skipped = self.steps is None and latest.requested not in (None, restored.number)
        return stepping.stranded(restored.place.position) if resumes and not epoch_is_skipped else 0

    def epoch(self, stepping: Stepping) -> int:
        """Return the number of the running pass, or of the next pass if none is running."""
        self._undo_peek()
        if self._requested is None and self._is_running():
            return self._passes[-1].start.number
        return self._next_start(stepping).number

    def state(self, stepping: Stepping, orders: EpochOrders, rewind: int) -> State:
        """Return the state to save, as it was `rewind` batches ago."""
        self._undo_peek()
        mid_pass = self._is_running() and self._passes[-1].delivered < self._passes[-1].length
        if self._requested is not None and not mid_pass and not rewind:
            position = self._next_start(stepping)
        elif self._passes or rewind:
            record, rewind = self._pass_to_rewind(rewind)
            position, orders = record.mark(rewind), record.orders
        else:
            position = self._restored_position(stepping)
        return State(
            order=orders.of(position.place.epoch),
            mark=position,
            steps=self.steps,
            epoch_is_over=not (stepping.count(position.place.position) or stepping.stranded(position.place.position)),
            step=self._step_at(position.place, stepping),
        )

    def _pass_to_rewind(self, rewind: int) -> tuple[Pass, int]:
        """Return the pass in which going back `rewind` batches ends, and how far to go back within it."""
        remaining = rewind
        for record in reversed(self._passes):
            if remaining <= record.delivered:
                return record, remaining
            remaining -= record.delivered
        raise OptionError(
            f"rewind={rewind} reaches back past the {rewind - remaining} batches delivered since the loader was made "
            "or restored. Rewind only the batches that were taken and not trained on."
        )

    def _is_running(self) -> bool:
        return bool(self._passes) and not (self._passes[-1].dropped or self._passes[-1].exhausted)

    def _undo_peek(self) -> None:
        """Forget a dropped pass that delivered nothing, or that came first and delivered only one batch."""
        if self._passes and (last := self._passes[-1]).dropped and not last.exhausted:
            peeked = last.delivered == 1 and len(self._passes) == 1
            if peeked or not last.delivered:
                self._passes.pop()
                if peeked and last.requested is None:
                    self.peeks += 1
                if self._requested is None:
                    self._requested = last.requested

    def _next_start(self, stepping: Stepping) -> PassPosition:
        restored, number = self._restored_position(stepping), self._requested
        if not self._passes:
            if number == restored.number or (number is None and self._steps_left(restored, stepping)):
                return restored
        elif self.steps == math.inf:
            return self._passes[-1].mark()
        if number is None:
            number = (self._passes[-1].start if self._passes else restored).number + 1
        if self.steps is None:
            if (place := EpochPosition(number, 0)) < self._earliest.place:
                raise self._before_change_error(f"The start of epoch {number}")
            return PassPosition(place, number, 0)
        if (steps := (number - restored.number) * int(self.steps) - restored.taken) >= 0:
            return PassPosition(stepping.advance(restored.place, steps), number, 0)
        step = max(0, self._step_at(restored.place, stepping) + steps)
        if step < self._earliest.step:
            raise self._before_change_error(f"The start of pass {number}")
        return PassPosition(self._place_at(step, stepping), number, 0)

    def _step_at(self, place: EpochPosition, stepping: Stepping) -> int:
        return self._earliest.step + stepping.steps_before(place) - stepping.steps_before(self._earliest.place)

    def _place_at(self, step: int, stepping: Stepping) -> EpochPosition:
        return stepping.advance(self._earliest.place, step - self._earliest.step)

    def _before_change_error(self, what: str) -> OptionError:
        return OptionError(
            f"{what} lies before step {self._earliest.step}, at which the Mix last changed, and the loaded state does "
            "not know the batches from before that. To go back so far, load an earlier state."
        )

    def _steps_left(self, position: PassPosition, stepping: Stepping) -> float:
        return stepping.count(position.place.position) if self.steps is None else self.steps - position.taken

    def _restored_position(self, stepping: Stepping) -> PassPosition:
        """Return the restored position, counted in this loader's passes, whose length may differ from the saved one."""
        if isinstance(self._restore_point, int):
            place, steps = self._place_at(self._restore_point, stepping), self._restore_point
        else:
            saved, saved_steps = self._restore_point.mark, self._restore_point.steps
            if self.steps and saved_steps and (self.steps == math.inf) == (saved_steps == math.inf):
                return saved._replace(taken=int(min(saved.taken, self.steps)))
            place, steps = saved.place, self._step_at(saved.place, stepping)
        if self.steps is None:
            return PassPosition(place, place.epoch, 0)
        if self.steps == math.inf or not steps:
            return PassPosition(place, 0, steps)
        number, earlier_steps = divmod(steps - 1, int(self.steps))
        return PassPosition(place, number, earlier_steps + 1)
