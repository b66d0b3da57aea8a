"""Host utilities: files, threads, memory, progress and tables."""
