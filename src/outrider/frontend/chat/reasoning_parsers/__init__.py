"""How each family of models sets its reasoning apart from its answer."""
