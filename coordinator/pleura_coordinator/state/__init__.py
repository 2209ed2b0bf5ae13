"""What a coordinator keeps on disk."""
