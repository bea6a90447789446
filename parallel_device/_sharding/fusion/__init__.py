"""Deferred work on split arrays: nodes are recorded on a tape, and run as one cached program."""
