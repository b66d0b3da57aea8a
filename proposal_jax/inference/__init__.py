"""From paths and arrays to results in each image's own pixels."""
