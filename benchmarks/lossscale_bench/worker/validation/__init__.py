"""Checks that a case computes the correct step before it is timed."""
