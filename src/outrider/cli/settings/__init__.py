"""Defines our settings, and reads them from flags, variables and a config file."""
