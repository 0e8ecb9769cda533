"""What the adapters of all engines share: what the bytes mean, and how a request passes between two servers.

An adapter imports only this package and pdfsm's public names. See `docs/adding_an_engine.md`.
"""
