"""The receiving side, which drives every transfer."""
