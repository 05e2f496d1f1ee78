"""Detect an interface whose captures have stopped while those of another one continue."""

from iotctl.detection.health import MAX_IDLE_INTERVALS, warn_of_silence
from iotctl.detection.spool.state import MAX_OVERLAP_US, SpoolState


def update_silent_streams(state: SpoolState) -> None:
    """Update `is_silent` of each stream in `state`, and log the streams that have become silent.

    A stream also stops if the clock jumps or the file names change, but its successor then has the
    same interface or starts later. Deleting the last capture of a stream retires its interface.
    """
    active_streams = [s for s in state.streams if s.idle_run_count < MAX_IDLE_INTERVALS]
    active_interfaces = {stream.interface for stream in active_streams}
    for stream in state.streams:
        if stream.interface in active_interfaces or not state.is_capture_present(
            stream.current_capture_id
        ):
            stream.is_silent = False
        elif not stream.is_silent and any(
            other.first_us + MAX_OVERLAP_US < stream.last_us < other.last_us
            for other in active_streams
        ):
            stream.is_silent = True
            warn_of_silence(f"the interface of {stream.current_path}", stream.last_us, "runs")
    state.health.has_silent_interface = any(stream.is_silent for stream in state.streams)
