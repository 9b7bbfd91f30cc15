"""Optimizers, groups, schedules and clipping."""
