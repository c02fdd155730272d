"""The shared state as bytes: MessagePack, with arrays in numpy's own format and no pickle."""

import io
from typing import Any

import msgspec
import numpy as np

from stream_pv.calibration.history import History
from stream_pv.calibration.ledger import Ledger
from stream_pv.calibration.outcomes import PRESUMED
from stream_pv.calibration.rule import Aim
from stream_pv.calibration.selection import Selection
from stream_pv.calibration.shared import Shared
from stream_pv.calibration.shift import Frame
from stream_pv.calibration.steering import Steering
from stream_pv.calibration.track import Track
from stream_pv.calibration.windows import RollingWindow

FORMAT = 1

_SHARED = ("clock", "overflowed", "held_out", "held_out_scales", "shift", "biased")
_TRACK = ("seen", "rounds", "room", "patience", "sample", "stretch", "presumed_until", "tailless")


def dump(shared: Shared) -> bytes:
    shared.count_receipts()
    state = {name: getattr(shared, name) for name in _SHARED} | {
        "ledger": shared.ledger,
        "selection": shared.selection,
        "frame": shared.frame,
        "uncounted": (shared.uncounted_rows, shared.uncounted_labels),
        "segments": list(shared.by_name),
        "tracks": [[_dump_track(track) for track in pool.tracks] for pool in shared.pools],
    }
    return msgspec.msgpack.encode((FORMAT, state), enc_hook=_pack_array)


def load(data: bytes, like: Shared) -> Shared:
    """Restore a dump under the settings of `like`."""
    try:
        version, state = msgspec.msgpack.decode(data, type=tuple[int, msgspec.Raw])
        if version != FORMAT:
            raise ValueError(f"its format is {version}, and this version reads only {FORMAT}")
        return _load(msgspec.msgpack.decode(state, ext_hook=_unpack_array), like)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cannot load the saved calibration: {error}") from error


def _dump_track(track: Track) -> dict[str, Any]:
    return {name: getattr(track, name) for name in _TRACK} | {
        "pending": track.pending,
        "presumed": track.presumed,
        "history": track.history,
        "steering": track.steering,
        "rolling": track.rolling and (track.rolling.entries(), track.rolling.evicted),
        "aim": track.aim,
    }


def _load(state: dict[str, Any], like: Shared) -> Shared:
    shared = Shared(like.aims, like.max_segments, like.audited)
    for name in _SHARED:
        setattr(shared, name, state[name])
    shared.ledger, shared.selection = Ledger(**state["ledger"]), Selection(**state["selection"])
    shared.frame = state["frame"] and Frame(**state["frame"])
    shared.uncounted_rows, shared.uncounted_labels = map(bytearray, state["uncounted"])
    for name in state["segments"]:
        shared.admit(name, 0)
    outdated = []
    for pool, tracks in zip(shared.pools, state["tracks"], strict=False):
        for track, saved in zip(pool.tracks, tracks, strict=True):
            if not _load_track(track, saved):
                outdated.append((pool, track))
    shared.tailless = {pool.key for pool in shared.pools if pool.tracks[0].tailless}
    for pool, track in outdated:
        shared.refresh(pool, track)
    return shared


def _load_track(track: Track, saved: dict[str, Any]) -> bool:
    """Return whether the track was saved under the settings that it has now."""
    for name in _TRACK:
        setattr(track, name, saved[name])
    track.pending, track.presumed = bytearray(saved["pending"]), bytearray(saved["presumed"])
    track.history, track.steering = History(**saved["history"]), Steering(**saved["steering"])
    track.history.packed = bytearray(track.history.packed)
    was, aim = Aim(**saved["aim"]), track.aim
    same = (was.method, was.capacity) == (aim.method, aim.capacity)
    if track.rolling is not None and same:
        entries, evicted = saved["rolling"]
        track.rolling = RollingWindow(
            aim.capacity, list(map(tuple, entries)), evicted and tuple(evicted)
        )
    elif track.rolling is not None:
        rows = track.history.rows
        track.rolling.update(rows.compress(rows["stratum"] != PRESUMED).tobytes() + track.pending)
    return same


def _pack_array(array: Any) -> msgspec.msgpack.Ext:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return msgspec.msgpack.Ext(0, file.getvalue())


def _unpack_array(_: int, data: memoryview) -> Any:
    return np.load(io.BytesIO(data), allow_pickle=False)
