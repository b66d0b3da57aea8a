"""The convolutional stages of ImageNet classifiers, and their registry."""
