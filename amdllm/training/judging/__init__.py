"""Scoring by a reward model, alone or beside rules, through verl's reward loop."""
