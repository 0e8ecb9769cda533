"""The ways in which the demo ends early. Importing this needs no torch."""


class BadRequest(Exception):
    """The options cannot work."""


class ModelUnavailable(BadRequest):
    """The model needs a hub or a package that is not there."""


class StageFailed(Exception):
    """A request failed, or a process did."""
