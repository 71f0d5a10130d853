"""Finds slow ranks.

`sequential_test.py` decides that a rank is slower than its peers, `attribution.py` that it is the culprit,
and `detector.py` runs both. NCCL jobs that give only enqueue times have two more detectors: `late_calls.py`
for slow hosts, and `device_times.py` for slow GPUs.
"""
