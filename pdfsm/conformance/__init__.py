"""The checks that every transport must pass, on each of its paths, in real processes."""
