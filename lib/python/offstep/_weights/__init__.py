"""How weights stay true: noticing edits, and getting new weights to their readers."""
