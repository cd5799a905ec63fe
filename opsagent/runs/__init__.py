"""What every way in shares: from a person's choices to sources, agents and a run."""
