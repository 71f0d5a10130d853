"""Stage 5: turn findings into anomaly records, and state into summaries."""
