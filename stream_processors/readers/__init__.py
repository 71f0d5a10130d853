"""Recorded files as input for the engine: tables, `nvidia-smi` logs and Flight Recorder dumps."""

from stream_processors.readers.reading import read_recording

__all__ = ["read_recording"]
