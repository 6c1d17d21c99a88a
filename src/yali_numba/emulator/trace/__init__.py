"""Pictures of a run under the checker: `timeline` records one, and `svg` and `chrome` write it."""
