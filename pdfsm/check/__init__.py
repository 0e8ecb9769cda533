"""The model checker: it drives the production protocol through every order of events."""
