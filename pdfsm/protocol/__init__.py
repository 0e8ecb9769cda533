"""The transfer protocol without I/O: facts and the time go in, commands and events come out."""
