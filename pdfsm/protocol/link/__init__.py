"""What both sides share: the link to a peer, and the base of every request. It knows neither side."""
