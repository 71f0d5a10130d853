"""Finds slow ranks.

`evidence.py` decides that a rank is slower than its peers, and `attribution.py` that it is the culprit.
`detector.py` runs both, and makes the decision. NCCL jobs that give only enqueue times have two more
detectors: `late_calls_detector.py` for slow hosts, and `device_detector.py` for slow GPUs.
"""
