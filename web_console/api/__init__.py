"""`/api/v1/` for jobs, ranks, anomalies and the fleet."""
