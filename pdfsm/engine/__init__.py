"""What the adapters of all engines share: what the bytes mean, and where the settings come from."""
