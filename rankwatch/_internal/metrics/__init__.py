"""Every metric that rankwatch exports, a file for each area. They generate `docs/reference/metrics.md`."""

import importlib
import pkgutil

from rankwatch._internal.metrics.catalogue import CATALOGUE, MEASUREMENTS, Measurement, Metric

__all__ = ["CATALOGUE", "MEASUREMENTS", "Measurement", "Metric"]

# Import every area now, so that the catalogue is complete and always has the same order.
for _area in sorted(module.name for module in pkgutil.iter_modules(__path__)):
    importlib.import_module(f"{__name__}.{_area}")
