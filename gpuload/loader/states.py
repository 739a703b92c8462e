"""Saving a loader's state, and fitting a saved state to a loader whose sources may have changed."""

from dataclasses import replace
from typing import Any, NamedTuple

from gpuload.loader.factory import PipelineFactory
from gpuload.plan.mix_state import dump_mix_state, parse_mix_state
from gpuload.plan.mixing import Phase
from gpuload.plan.state import State
from gpuload.plan.steps import Milestone


class Restored(NamedTuple):
    state: State
    phase: Phase | None = None  # of a mixture
    has_new_data: bool = False  # whether the loader reads files that the one which saved the state did not


def dump_state(factory: PipelineFactory, state: State, phase: Phase | None) -> dict[str, Any]:
    return dump_mix_state(state, phase) if phase else state.dump(factory.sources.identity)


def parse_state(factory: PipelineFactory, saved: object) -> Restored:
    sources, options = factory.sources, factory.options.order
    if not (mixture := sources.mixture):
        state = State.parse(saved, sources.identity)
        options.check_agrees(state.order)
        return Restored(state)

    state, old = parse_mix_state(saved, mixture)
    options.check_agrees(state.order)
    place, order = state.mark.place, options.restored(sources.size, state.order, 0).later
    step = factory.stepping().steps_before(place) if state.step is None else state.step  # Version 1 does not have it.
    phase = old.resumed(mixture, order, Milestone(place, step), state.epoch_is_over)
    if phase.start != old.start:
        state = state.moved_to(phase.start.place)
    has_new_data = not phase.shares.keys() <= old.shares.keys()
    return Restored(replace(state, order=order), phase, has_new_data)
