"""Turn other libraries' transforms into chains of steps, and draw those for many images at once."""
