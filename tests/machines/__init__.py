"""Follows docs/several-machines.md on machines that are namespaces:  python -m tests.machines"""
