"""Lifecycles as data: loading specs, firing them, and agreeing on them across ranks."""
