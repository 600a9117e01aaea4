"""What episodes and metrics say: figures, alarms, audits and reports."""
