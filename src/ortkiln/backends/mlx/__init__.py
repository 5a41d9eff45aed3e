"""Runs core graphs on MLX. `lower/` fits a graph to its operators; the other modules call them."""
