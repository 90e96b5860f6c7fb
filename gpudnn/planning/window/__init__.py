"""Plans for sliding windows: pooling, its gradients, and depthwise convolution."""
