"""Two-stage cascade SVMs (Zhang and Torr): linear filters per window size, then calibration."""
