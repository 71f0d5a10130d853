"""The agent's side of a capture that the probe records inside a job."""
