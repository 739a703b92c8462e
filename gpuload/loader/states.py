"""Saving a loader's state, and fitting a saved state to a loader whose sources may have changed."""

from dataclasses import replace
from typing import Any, NamedTuple

from gpuload.errors import StateError
from gpuload.loader.factory import PipelineFactory
from gpuload.loader.new_files import compare_files, exclude_option
from gpuload.loader.sources import Sources
from gpuload.plan.mix_state import dump_mix_state, parse_mix_state
from gpuload.plan.mixing import Mixture, Phase
from gpuload.plan.state import State, describe_difference, option_for_saved_files, other_data_error
from gpuload.plan.steps import Milestone


class Restored(NamedTuple):
    state: State
    phase: Phase | None = None  # of a mixture
    has_new_data: bool = False  # whether the loader reads files that the one which saved the state did not


def dump_state(factory: PipelineFactory, state: State, phase: Phase | None) -> dict[str, Any]:
    return dump_mix_state(state, phase) if phase else state.dump(factory.sources.identity, factory.sources.file_tags)


def parse_state(factory: PipelineFactory, saved: object) -> Restored:
    mixture = factory.sources.mixture
    restored = _fit_to_mixture(factory, mixture, saved) if mixture else _fit_to_source(factory.sources, saved)
    factory.options.order.check_agrees(restored.state.order)
    return restored


def _fit_to_source(sources: Sources, saved: object) -> Restored:
    """Between two epochs a position names no row, so the data may have grown."""
    (state, old, old_tags), data = State.parse(saved), sources.identity
    if not (difference := describe_difference(old, data)):
        return Restored(state)
    if old.sample_kind != data.sample_kind:
        raise other_data_error(difference, "Make the samples as they were")
    option, index = option_for_saved_files(old, data), sources.all[0].index
    new_files, lost = compare_files(old_tags, sources.file_tags, index.rows.files)
    if old_tags and new_files and not lost:
        place = state.mark.place
        if state.epoch_is_over:
            return Restored(state.moved_to(place._replace(position=data.samples)), has_new_data=True)
        if not place.position:
            return Restored(state, has_new_data=True)
        option = option or exclude_option(index.rows.files, new_files, index.dataset._catalog.file_choice.exclude)
        without_steps = "" if state.steps is None else "leave out the Loader's steps, and "  # or a pass runs beyond it
        raise StateError(
            f"The state was saved in the middle of epoch {place.epoch}, and files have been added since: {difference}. "
            f"To finish that epoch, {without_steps}give the Dataset {option}. A state from the end of the epoch then "
            "loads with the new files."
        )
    if 0 < lost < len(old_tags):
        difference += f"; {lost} of its files are gone or give other rows"
    if option:
        raise other_data_error(difference, f"Give the Dataset {option}")
    if old.table_version is not None and old.table_version == data.table_version:
        # Iceberg renames columns without a new snapshot.
        advice = "The version is the same, so the table, its columns or the filters differ. Pass the original ones"
        raise other_data_error(difference, advice)
    raise other_data_error(difference)


def _fit_to_mixture(factory: PipelineFactory, mixture: Mixture, saved: object) -> Restored:
    (state, old), sources, options = parse_mix_state(saved, mixture), factory.sources, factory.options.order
    place, order = state.mark.place, options.restored(sources.size, state.order, 0).later
    step = factory.stepping().steps_before(place) if state.step is None else state.step  # Version 1 does not have it.
    phase = old.resumed(mixture, order, Milestone(place, step), state.epoch_is_over)
    if phase.start != old.start:
        state = state.moved_to(phase.start.place)
    has_new_data = not phase.shares.keys() <= old.shares.keys()
    return Restored(replace(state, order=order), phase, has_new_data)
