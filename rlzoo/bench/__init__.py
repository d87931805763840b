"""Workloads, timing, results, comparison and plots."""
