"""`pdfsm demo`: a small disaggregated server. `stages.py` is the part that shows how to embed pdfsm."""
