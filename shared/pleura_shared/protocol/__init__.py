"""What a coordinator and its sites agree on: messages, accounting and aggregation."""
