"""Model servers: their figures, findings and slow requests, for the API, Prometheus and InfluxDB."""
