"""A program to a generated folder, and back."""
