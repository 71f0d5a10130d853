"""Stage 4: what the earlier stages have learned about a job. The detectors read this."""
