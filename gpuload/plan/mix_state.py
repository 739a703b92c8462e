"""The stored state of a mixture. docs/formats.md describes it.

Version 2 adds the mixture's phase to the state of a single source. Like `state`, this spells out every key.
"""

import json
from dataclasses import replace
from fractions import Fraction
from typing import Any

from gpuload.digests import json_digest
from gpuload.errors import StateError
from gpuload.plan.mixing import Mixture, Phase, SourceRecord
from gpuload.plan.source_order import BegunEpoch, LaneRange, SourceProgress
from gpuload.plan.state import (
    MIX_VERSION,
    DataIdentity,
    State,
    describe_difference,
    not_a_state_error,
    option_for_saved_files,
    other_data_error,
    read_extra,
    read_int,
)
from gpuload.plan.steps import EpochPosition, Milestone


def mixture_identity(mixture: Mixture) -> DataIdentity:
    """Identify a mixture as a whole, as version 1 of the state does."""
    identities, weights = mixture.identities, list(map(str, mixture.weights))
    shares = zip(mixture.names, identities, mixture.weights, strict=True)
    described = (f"{name}: {one.sample_kind or 'rows'} x {float(weight):.9g}" for name, one, weight in shares)
    return DataIdentity(
        fingerprint=json_digest([[one.fingerprint for one in identities], mixture.names, weights, mixture.samples]),
        contents=json_digest([one.contents for one in identities]),
        files=sum(one.files for one in identities),
        samples=mixture.samples,
        names=json_digest([one.names for one in identities]),
        sample_kind=f"Mix({', '.join(described)})",
    )


def dump_mix_state(state: State, phase: Phase) -> dict[str, Any]:
    mix = {
        "samples": phase.samples,
        "staggered": phase.is_staggered,
        "since": {
            "epoch": phase.start.place.epoch,
            "position": phase.start.place.position,
            "step": phase.start.step,
            "samples": phase.samples_before,
        },
        "sources": [_dump_source(name, source) for name, source in phase.sources.items()],
    }
    return state.dump_with(
        MIX_VERSION, _checksum(mix, phase.order.lanes), {"mix": mix, "step": state.step}, phase.samples
    )


def parse_mix_state(saved: Any, mixture: Mixture) -> tuple[State, Phase]:
    """Read either version. Raise StateError if a source of `mixture` has other data than the state has for its name."""
    extra = read_extra(saved)
    if saved["version"] < MIX_VERSION:
        return _migrate(saved, extra, mixture)
    if saved["fingerprint"] != _checksum(mix := extra.get("mix"), saved["lanes"]):
        raise not_a_state_error("its 'lanes' or its record of the Mix have been changed")
    assert isinstance(mix, dict)
    state, since = replace(State.read(saved, extra, mix["samples"]), step=read_int(extra, "step")), mix["since"]
    phase = Phase(
        sources={source["name"]: _parse_source(source) for source in mix["sources"]},
        samples=mix["samples"],
        order=state.order,
        start=Milestone(EpochPosition(since["epoch"], since["position"]), since["step"]),
        samples_before=since["samples"],
        is_staggered=mix["staggered"],
    )
    if state.mark.place < phase.start.place:
        raise not_a_state_error("its position lies before the last change of its Mix")
    for name, identity in zip(mixture.names, mixture.identities, strict=True):
        if name in phase.sources and (difference := describe_difference(phase.sources[name].identity, identity)):
            option = option_for_saved_files(phase.sources[name].identity, identity)
            advice = f"Pass {option} to that source's Dataset" if option else "Give that source its original files"
            raise StateError(
                f"The state was saved for other data in source {name!r} of the Mix: {difference}. Its position would "
                f"mean other samples here. {advice}, or give it a new name to start it from its beginning."
            )
    return state, phase


def _migrate(saved: Any, extra: dict[str, Any], mixture: Mixture) -> tuple[State, Phase]:
    """Version 1 has one digest of all the sources and weights, so only the same Mix can say where its sources stand."""
    identity = mixture_identity(mixture)
    if difference := describe_difference(DataIdentity.read(saved["fingerprint"], extra), identity):
        if not str(extra.get("form")).startswith("Mix("):
            raise other_data_error(difference)
        raise StateError(
            f"The state was saved for other data: {difference}. It has format version 1, which fits only the very Mix "
            "that saved it. Load it into a loader of that Mix. That loader's state_dict() then fits a Mix with other "
            "weights or sources too."
        )
    state = State.read(saved, extra, identity.samples)
    return state, replace(Phase.first(mixture, state.order), is_staggered=False)


def _checksum(mix: object, lanes: object) -> str:
    """The record says which samples of a window to pick, and kernels do not check their bounds."""
    return json_digest([json.dumps(mix, sort_keys=True), str(lanes)])


def _dump_source(name: str, source: SourceRecord) -> dict[str, Any]:
    progress = source.progress
    begun = [
        {
            "epoch": epoch.number,
            "lanes": epoch.lanes,
            "window": epoch.window,
            "shift": epoch.shift,
            "ranges": [[part.lane, part.start, part.stop] for part in epoch.ranges],
        }
        for epoch in progress.begun
    ]
    return {
        "name": name,
        "fingerprint": source.identity.fingerprint,
        **source.identity.dump(),
        "weight": str(source.weight),
        "window": source.window,
        "taken": progress.taken,
        "offset": progress.offset,
        "begun": begun,
        "next_epoch": progress.next_epoch,
    }


def _parse_source(saved: dict[str, Any]) -> SourceRecord:
    begun = tuple(
        BegunEpoch(
            number=epoch["epoch"],
            lanes=epoch["lanes"],
            window=epoch["window"],
            shift=epoch["shift"],
            ranges=tuple(LaneRange(lane=lane, start=start, stop=stop) for lane, start, stop in epoch["ranges"]),
        )
        for epoch in saved["begun"]
    )
    return SourceRecord(
        identity=DataIdentity.read(saved["fingerprint"], saved),
        weight=Fraction(saved["weight"]),
        window=saved["window"],
        progress=SourceProgress(
            taken=tuple(saved["taken"]), offset=saved["offset"], begun=begun, next_epoch=saved["next_epoch"]
        ),
    )
