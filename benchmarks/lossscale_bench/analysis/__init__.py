"""From stored runs to tables, intervals and verdicts."""
