"""Translates the flags of our peers, vLLM and llama.cpp. The guides' tables come from here."""
