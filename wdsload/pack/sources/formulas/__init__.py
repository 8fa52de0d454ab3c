"""Images of formulas, with their LaTeX."""
