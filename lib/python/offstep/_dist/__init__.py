"""Collectives, and what the ranks must have alike."""
