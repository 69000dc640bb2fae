"""Plots. Each function draws on the matplotlib axes it is given, or on new ones, and returns them."""
