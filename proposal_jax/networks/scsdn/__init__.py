"""The Simultaneous Contour and Symmetry Detection Network of Ke, Chen and Ye."""
