"""TVGTANet: adapters and cross-attention on frozen networks, guided by CLIP."""
