"""Timing calls and searching for the fastest plans: at set-up, and for the tools."""
