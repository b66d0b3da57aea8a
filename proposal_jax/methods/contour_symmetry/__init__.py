"""Regions and sliding windows, scored by the contours and symmetry axes that they enclose."""
