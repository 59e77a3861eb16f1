"""Drafters for heads (EAGLE, MTP, DFlash), whose KV cache lies in the target model's pages."""
