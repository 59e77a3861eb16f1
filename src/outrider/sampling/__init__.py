"""Each sequence's sampling rules: penalties, bans, grammars and the thinking budget."""
