"""`scripts/accept`: prove and time cogmill on this machine, the most important things first."""
