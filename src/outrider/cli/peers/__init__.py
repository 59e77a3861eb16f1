"""What the flags of vLLM and llama.cpp mean here. The guides' tables are made from these."""
