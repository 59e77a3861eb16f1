"""Defines each command's arguments and its --help, without importing anything slow."""
