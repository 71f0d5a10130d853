"""What stages 1 to 3 have learned about a job. The detectors read this."""
