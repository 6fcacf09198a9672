"""Runs on the host: boots guests, and drives PBS and cpusetctl inside them."""
