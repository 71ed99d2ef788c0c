"""Plots, video and the keyboard."""
