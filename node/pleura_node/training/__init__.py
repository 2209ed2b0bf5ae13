"""What a patient teaches the network: the cached films, their augmentation and the joint loss."""
