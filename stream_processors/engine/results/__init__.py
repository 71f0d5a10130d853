"""Stage 6: turn findings into anomaly records, and state into summaries."""
