"""Metrics, stories and traces. It watches the protocol, and changes nothing."""
