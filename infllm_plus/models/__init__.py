"""What differs between model families: layer kinds, the attention hook, rotation and shapes."""
