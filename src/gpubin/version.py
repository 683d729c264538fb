import time

__version__ = "0.2.0"
IMPORTED_AT = time.time_ns()
