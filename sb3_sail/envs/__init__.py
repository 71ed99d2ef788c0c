"""Environments and environment pipelines."""
