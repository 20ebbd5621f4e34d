"""The profiler and the tensor dump, and the commands that read what they write."""
