"""Examines a machine and a sender for what would keep transfers from working."""
