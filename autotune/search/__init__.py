"""Probes, proposals, the study, worker processes and confirmation."""
