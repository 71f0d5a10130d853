"""Slow ranks. `detector.py` decides; `late_calls.py` and `device_times.py` cover what it cannot see."""
