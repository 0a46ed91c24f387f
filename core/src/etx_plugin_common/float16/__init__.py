"""These modules hold the steps of ``common/float16-range``."""
