"""Reads what earlier releases wrote, beside what this one writes."""
