"""Tests of word maps and of word confidence: against labels, and by deleting patches."""
