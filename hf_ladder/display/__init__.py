"""A report's figures as tables and plots."""
