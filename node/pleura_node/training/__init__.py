"""What a film teaches the network: its augmentation and the joint loss."""
