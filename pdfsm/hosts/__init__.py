"""Adapters for serving engines. They translate, and leave every lifecycle decision to the specs."""
