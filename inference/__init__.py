"""Decoders, searches, evaluation and reports."""
