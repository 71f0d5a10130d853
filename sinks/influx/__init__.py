"""Results as InfluxDB points."""
