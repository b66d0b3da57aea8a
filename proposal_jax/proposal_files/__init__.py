"""Generating, converting and reading proposal files."""
