"""Turns a graph into a step list: what is stored, in which slots, and with which barriers."""
