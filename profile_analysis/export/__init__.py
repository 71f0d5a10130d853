"""An analysis as JSON, or as one trace for Perfetto."""
