"""The sending side: rooms, requests, and the transfers that it serves."""
