"""A program to launches, on a GPU or in the emulator."""
