"""What runs core graphs."""
