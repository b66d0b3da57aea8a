"""A class-agnostic mask head, which segments the object in any box."""
