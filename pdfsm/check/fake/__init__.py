"""Fake I/O behind the real seams. Nothing in it happens until an explorer says so.

A rank refers to no other. What it does to them comes out as values, in `FakeIO.outbox`.
"""
