"""What the commands do, as functions. The public ones are exported by `autotune`."""
