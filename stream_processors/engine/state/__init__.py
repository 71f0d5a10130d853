"""Stage 4: `JobState` runs stages 1 to 3, and keeps their results for the detectors."""
