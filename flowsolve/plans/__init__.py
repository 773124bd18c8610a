"""What a solver is, and how a plan of coefficients is made, cached, stored and run."""
