"""What the probe reports all the time: collectives, steps and device times."""
